// Checks on operands. Python has made the same ones, but anyone can call a handler by name.
#pragma once

#include <limits>

#include "common/status.h"
#include "common/tensor.h"

namespace infiniops {

inline Status ExpectRank(const char* name, const Tensor& tensor, int least, int most) {
  if (tensor.rank() >= least && tensor.rank() <= most) return {};
  return InvalidArgument('`', name, "` must have ", least,
                         least == most ? "" : Concatenate(" to ", most), " axes, got ",
                         tensor.shape);
}

inline Status ExpectDType(const char* name, const Tensor& tensor, DType dtype) {
  if (!tensor.present || tensor.dtype == dtype) return {};
  return InvalidArgument('`', name, "` must be ", dtype, ", got ", tensor.dtype);
}

inline Status ExpectUnitStride(const char* name, const Tensor& tensor) {
  if (tensor.rank() == 0 || tensor.shape[-1] <= 1 || tensor.stride(-1) == 1) return {};
  return InvalidArgument('`', name, "` must be contiguous in its last axis, got stride ",
                         tensor.stride(-1));
}

// A float tensor with `least` to `most` axes, the last one contiguous.
inline Status ExpectFloats(const char* name, const Tensor& tensor, int least,
                           int most = kMaxOperandRank) {
  if (!IsFloat(tensor.dtype)) {
    return InvalidArgument('`', name, "` must be float32, float16 or bfloat16, got ", tensor.dtype);
  }
  INFINIOPS_TRY(ExpectRank(name, tensor, least, most));
  return ExpectUnitStride(name, tensor);
}

// Exactly this dtype and shape, the last axis contiguous. An absent tensor passes.
inline Status Expect(const char* name, const Tensor& tensor, DType dtype, const Shape& shape) {
  if (!tensor.present) return {};
  INFINIOPS_TRY(ExpectDType(name, tensor, dtype));
  if (tensor.shape != shape) {
    return InvalidArgument('`', name, "` must be ", shape, ", got ", tensor.shape);
  }
  return ExpectUnitStride(name, tensor);
}

inline Status ExpectBroadcastable(const char* name, const Tensor& tensor, const Shape& target) {
  bool fits = tensor.rank() <= target.rank;
  for (int back = 1; fits && back <= tensor.rank(); ++back) {
    fits = tensor.shape[-back] == 1 || tensor.shape[-back] == target[-back];
  }
  if (fits) return {};
  return InvalidArgument('`', name, "` must broadcast to ", target, ", got ", tensor.shape);
}

// For counts that kernels hold in 32 bits. The margin lets them round up to a tile.
inline Status ExpectCountFits(const char* what, int64_t count) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max() - 4096;
  if (count <= kLimit) return {};
  return InvalidArgument(what, " must be at most ", kLimit, ", got ", count);
}

// Reads the `layer` operand for arrays whose leading axis is `stacked`'s.
inline LayerIndex LayerOf(const Tensor& layer, const Tensor& stacked) {
  return layer.present ? LayerIndex{layer.as<const int32_t>(), stacked.shape[0]} : LayerIndex{};
}

}  // namespace infiniops
