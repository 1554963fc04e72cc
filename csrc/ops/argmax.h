#pragma once

#include "common/expect.h"

namespace infiniops {

// The first index of the largest value in the last axis. NaN is the largest of all.
struct Argmax {
  static constexpr const char* kName = "argmax";

  Tensor out, input;
  Tensor logprobs;  // If present, the log-softmax of each row at its index. `fuse` asks for it.

  template <class Binder>
  void Bind(Binder& bind) {
    bool with_logprobs = false;
    bind.Flag("with_logprobs", with_logprobs);
    bind.Output("out", out);
    if (with_logprobs) bind.Output("logprobs", logprobs);
    bind.Input("input", input);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("input", input, 1));
    if (input.shape[-1] == 0) {
      return InvalidArgument("`input` must have a last axis that is not empty, got ", input.shape);
    }
    INFINIOPS_TRY(Expect("logprobs", logprobs, DType::kFloat32, input.shape.DropLast()));
    if (out.dtype == DType::kInt64) return Expect("out", out, out.dtype, input.shape.DropLast());
    INFINIOPS_TRY(ExpectCountFits("the last axis of `input`, for int32 indices,", input.shape[-1]));
    return Expect("out", out, DType::kInt32, input.shape.DropLast());
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
