#pragma once

#include "common/expect.h"

namespace infiniops {

// out = input * rsqrt(mean(input^2) + epsilon) * weight, over the last axis.
struct RmsNorm {
  static constexpr const char* kName = "rms_norm";

  Tensor out, input, weight;
  float epsilon = 0;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("input", input);
    bind.OptionalInput("weight", weight);
    bind.Option("epsilon", epsilon);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("input", input, 1));
    INFINIOPS_TRY(Expect("weight", weight, input.dtype, {input.shape[-1]}));
    return Expect("out", out, input.dtype, input.shape);
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
