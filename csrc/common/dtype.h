// Element types.
#pragma once

#include <ostream>

namespace infiniops {

// The element type of a tensor. The `kBytes` types stand for every other dtype of that size, which
// kernels only move.
enum class DType {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kInt32,
  kInt64,
  kBytes1,
  kBytes2,
  kBytes4,
  kBytes8
};

constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
    case DType::kBytes1:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kBytes2:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kBytes4:
      return 4;
    default:
      return 8;
  }
}

constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool IsFloat8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

// A value made of this byte is a NaN in every float type.
constexpr unsigned char kNanByte = 0xFF;

inline std::ostream& operator<<(std::ostream& text, DType dtype) {
  constexpr const char* kNames[] = {"float32",     "float16", "bfloat16", "float8_e4m3fn",
                                    "float8_e5m2", "int32",   "int64"};
  if (dtype < DType::kBytes1) return text << kNames[static_cast<int>(dtype)];
  return text << "another " << SizeOf(dtype) << "-byte dtype";
}

}  // namespace infiniops
