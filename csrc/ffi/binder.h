// Fills an operator's parameters from the buffers and attributes of a custom call.
//
// Arguments are the operands that are present, in the order of `Bind`; bit i of the attribute
// `present` says whether the i-th is. Results are the outputs, then the operands written in place,
// then a workspace if the lowering added one.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/status.h"
#include "common/tensor.h"
#include "ops/copy.h"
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

// Keeps the first error, so that `Bind` reads as a plain list.
class Binder {
 public:
  Binder(xla::RemainingArgs arguments, xla::RemainingRets results, xla::Dictionary attributes)
      : arguments_(arguments), results_(results), attributes_(attributes) {
    Option("present", present_);
  }

  void Output(const char* name, Tensor& tensor) {
    auto result = results_.get<xla::AnyBuffer>(next_result_++);
    if (!result.has_value()) return Fail("the result `", name, "` is missing");
    View(name, **result, tensor);
  }

  void OptionalInput(const char* name, Tensor& tensor) {
    if (!(present_ >> next_operand_++ & 1)) return;
    auto argument = arguments_.get<xla::AnyBuffer>(next_argument_++);
    if (argument.has_value()) View(name, *argument, tensor);
    Require(name, tensor);
  }

  void Input(const char* name, Tensor& tensor) {
    OptionalInput(name, tensor);
    Require(name, tensor);
  }

  // An operand that the entry can read from one buffer and write to another. They are the same
  // one, unless the operand is a slice: XLA:GPU then points into the sliced array, drops the
  // alias, and expects the result in a buffer of its own.
  void OptionalRewritten(const char* name, Tensor& before, Tensor& after) {
    OptionalInput(name, before);
    if (!before.present) return;
    Output(name, after);
    if (after.shape != before.shape || after.dtype != before.dtype) {
      Fail("the result for `", name, "` must be ", before.dtype, ' ', before.shape, ", got ",
           after.dtype, ' ', after.shape);
    }
  }

  void Rewritten(const char* name, Tensor& before, Tensor& after) {
    OptionalRewritten(name, before, after);
    Require(name, before);
  }

  // An operand that the entry changes where it lies. If the alias was dropped, it is copied first.
  void InPlace(const char* name, Tensor& tensor) {
    Tensor before;
    Rewritten(name, before, tensor);
    if (before.data != tensor.data && !tensor.empty()) copies_.push_back({before, tensor});
  }

  const std::vector<Copy>& copies() const { return copies_; }

  template <class T>
  void Option(const char* name, T& value) {
    auto attribute = attributes_.get<T>(name);
    if (!attribute.has_value())
      return Fail("attribute `", name, "`: ", attribute.error().message());
    value = *attribute;
  }

  // Takes the workspace, if there is one, and checks that nothing is left over.
  Status Finish(Tensor& workspace) {
    if (next_result_ < results_.size()) Output("workspace", workspace);
    if (next_argument_ != arguments_.size() || next_result_ != results_.size()) {
      Fail("expected ", next_argument_, " operands and ", next_result_, " results, got ",
           arguments_.size(), " and ", results_.size());
    }
    return status_;
  }

 private:
  template <class... Parts>
  void Fail(const Parts&... parts) {
    if (status_.ok()) status_ = InvalidArgument(parts...);
  }

  void Require(const char* name, const Tensor& tensor) {
    if (!tensor.present) Fail("the operand `", name, "` is missing");
  }

  void View(const char* name, const xla::AnyBuffer& buffer, Tensor& tensor) {
    const std::optional<DType> dtype = FromXla(buffer.element_type());
    if (!dtype) return Fail('`', name, "` has the unsupported dtype ", buffer.element_type());
    if (buffer.dimensions().size() > kMaxOperandRank) {
      return Fail('`', name, "` must have at most ", kMaxOperandRank, " axes, got ",
                  buffer.dimensions().size());
    }
    Shape shape;
    for (int64_t size : buffer.dimensions()) shape = shape.Append(size);
    tensor = Tensor::Dense(buffer.untyped_data(), *dtype, shape);
  }

  xla::RemainingArgs arguments_;
  xla::RemainingRets results_;
  xla::Dictionary attributes_;
  int64_t present_ = 0;
  size_t next_operand_ = 0, next_argument_ = 0, next_result_ = 0;
  std::vector<Copy> copies_;
  Status status_;
};

}  // namespace infiniops::ffi
