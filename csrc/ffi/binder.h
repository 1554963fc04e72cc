// Fills an operator's parameters from the operands and attributes of a custom call, or of a step.
//
// Arguments are the operands that are present, in the order of `Bind`; bit i of the attribute
// `present` says whether the i-th is. Results are the outputs, then the operands written in place,
// then a workspace if the lowering added one.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ffi/buffers.h"
#include "ops/copy.h"

namespace infiniops::ffi {

constexpr int kWorkspaceAlignment = 16;

// The reader of one call's operands and options. It keeps the first error, so that `Bind` reads as
// a plain list.
class Binder {
 public:
  Binder(const Operands& operands, xla::Dictionary attributes)
      : arguments_(operands.arguments), results_(operands.results), attributes_(attributes) {
    Option("present", present_);
  }

  void Output(const char* name, Tensor& tensor) {
    if (next_result_ >= results_.size()) return Fail("the result `", name, "` is missing");
    tensor = results_[next_result_++];
  }

  void OptionalInput(const char* name, Tensor& tensor) {
    if (!(present_ >> next_operand_++ & 1)) return;
    if (next_argument_ < arguments_.size()) tensor = arguments_[next_argument_++];
    Require(name, tensor);
  }

  void Input(const char* name, Tensor& tensor) {
    OptionalInput(name, tensor);
    Require(name, tensor);
  }

  // An operand that the entry can read from one buffer and write to another. They are the same
  // one, unless a run still needs the operand, or it is a slice: XLA:GPU then points into the
  // sliced array, drops the alias, and expects the result in a buffer of its own.
  void OptionalRewritten(const char* name, Tensor& before, Tensor& after) {
    OptionalInput(name, before);
    if (!before.present) return;
    Output(name, after);
    if (before.data == after.data) in_place_.emplace_back(next_argument_ - 1, next_result_ - 1);
    if (after.shape != before.shape || after.dtype != before.dtype) {
      Fail("the result for `", name, "` must be ", before.dtype, ' ', before.shape, ", got ",
           after.dtype, ' ', after.shape);
    }
    if (!ExpectUnitStride(name, after).ok()) Fail("the result for `", name, "` must be contiguous");
  }

  void Rewritten(const char* name, Tensor& before, Tensor& after) {
    OptionalRewritten(name, before, after);
    Require(name, before);
  }

  // An operand that the entry changes where it lies. If the alias was dropped, it is copied first.
  void OptionalInPlace(const char* name, Tensor& tensor) {
    Tensor before;
    OptionalRewritten(name, before, tensor);
    if (before.data != tensor.data && !tensor.empty()) copies_.push_back({before, tensor});
  }

  void InPlace(const char* name, Tensor& tensor) {
    OptionalInPlace(name, tensor);
    Require(name, tensor);
  }

  const std::vector<Copy>& copies() const { return copies_; }

  template <class T>
  void Option(const char* name, T& value) {
    auto attribute = attributes_.get<T>(name);
    if (!attribute.has_value())
      return Fail("attribute `", name, "`: ", attribute.error().message());
    value = *attribute;
  }

  // An option that is false if the call leaves it out.
  void Flag(const char* name, bool& value) {
    if (attributes_.contains(name)) Option(name, value);
  }

  // An option that keeps its value if the call leaves it out.
  template <class T>
  void OptionWithDefault(const char* name, T& value) {
    if (attributes_.contains(name)) Option(name, value);
  }

  // Takes the workspace, if there is one, and checks that nothing is left over.
  Status Finish(Tensor& workspace) {
    if (next_result_ < results_.size()) Output("workspace", workspace);
    if (workspace.present && (!workspace.IsDense() ||
                              reinterpret_cast<uintptr_t>(workspace.data) % kWorkspaceAlignment)) {
      Fail("the workspace must be one aligned stretch of bytes, got ", workspace.shape);
    }
    if (next_argument_ != arguments_.size() || next_result_ != results_.size()) {
      Fail("expected ", next_argument_, " operands and ", next_result_, " results, got ",
           arguments_.size(), " and ", results_.size());
    }
    return status_;
  }

  // XLA ensures this for whole buffers. Overlapping views could make a kernel overwrite its
  // indices.
  Status ExpectApart() const {
    for (size_t result = 0; result < results_.size(); ++result) {
      const Extent written = results_[result].extent();
      bool overlaps = false;
      for (size_t other = 0; other < result; ++other) {
        overlaps |= written.Overlaps(results_[other].extent());
      }
      for (size_t argument = 0; argument < arguments_.size(); ++argument) {
        overlaps |= written.Overlaps(arguments_[argument].extent()) &&
                    !std::count(in_place_.begin(), in_place_.end(), std::pair(argument, result));
      }
      if (overlaps) return InvalidArgument("result ", result, " overlaps another operand");
    }
    return {};
  }

  template <class... Parts>
  void Fail(const Parts&... parts) {
    if (status_.ok()) status_ = InvalidArgument(parts...);
  }

 private:
  void Require(const char* name, const Tensor& tensor) {
    if (!tensor.present) Fail("the operand `", name, "` is missing");
  }

  const std::vector<Tensor>&arguments_, &results_;
  xla::Dictionary attributes_;
  int64_t present_ = 0;
  size_t next_operand_ = 0, next_argument_ = 0, next_result_ = 0;
  std::vector<Copy> copies_;
  std::vector<std::pair<size_t, size_t>> in_place_;  // An argument and its result.
  Status status_;
};

}  // namespace infiniops::ffi
