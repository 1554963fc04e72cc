// XLA's buffers as tensors.
#pragma once

#include <optional>
#include <vector>

#include "common/status.h"
#include "common/tensor.h"
#include "xla/ffi/api/ffi.h"

namespace infiniops::ffi {

namespace xla = ::xla::ffi;

inline std::optional<DType> FromXla(xla::DataType dtype) {
  switch (dtype) {
    case xla::F32:
      return DType::kFloat32;
    case xla::F16:
      return DType::kFloat16;
    case xla::BF16:
      return DType::kBFloat16;
    case xla::F8E4M3FN:
      return DType::kFloat8E4M3;
    case xla::F8E5M2:
      return DType::kFloat8E5M2;
    case xla::S32:
      return DType::kInt32;
    case xla::S64:
      return DType::kInt64;
    case xla::PRED:
    case xla::S8:
    case xla::U8:
      return DType::kBytes1;
    case xla::S16:
    case xla::U16:
      return DType::kBytes2;
    case xla::U32:
      return DType::kBytes4;
    case xla::U64:
    case xla::F64:
      return DType::kBytes8;
    default:
      return std::nullopt;
  }
}

// The tensors that a custom call, or one step of a run, reads and writes.
struct Operands {
  std::vector<Tensor> arguments, results;

  Status Read(xla::RemainingArgs given, xla::RemainingRets wanted) {
    for (size_t index = 0; index < given.size(); ++index) {
      const auto buffer = given.get<xla::AnyBuffer>(index);
      if (!buffer.has_value()) return InvalidArgument("operand ", index, " is not an array");
      INFINIOPS_TRY(Add("operand", *buffer, arguments));
    }
    for (size_t index = 0; index < wanted.size(); ++index) {
      auto buffer = wanted.get<xla::AnyBuffer>(index);
      if (!buffer.has_value()) return InvalidArgument("result ", index, " is not an array");
      INFINIOPS_TRY(Add("result", **buffer, results));
    }
    return {};
  }

 private:
  static Status Add(const char* kind, const xla::AnyBuffer& buffer, std::vector<Tensor>& tensors) {
    const std::optional<DType> dtype = FromXla(buffer.element_type());
    if (!dtype) {
      return InvalidArgument(kind, ' ', tensors.size(), " has the unsupported dtype ",
                             buffer.element_type());
    }
    if (buffer.dimensions().size() > kMaxOperandRank) {
      return InvalidArgument(kind, ' ', tensors.size(), " must have at most ", kMaxOperandRank,
                             " axes, got ", buffer.dimensions().size());
    }
    Shape shape;
    for (int64_t size : buffer.dimensions()) shape = shape.Append(size);
    tensors.push_back(Tensor::Dense(buffer.untyped_data(), *dtype, shape));
    return {};
  }
};

}  // namespace infiniops::ffi
