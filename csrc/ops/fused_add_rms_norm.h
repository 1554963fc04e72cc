#pragma once

#include "ops/rms_norm.h"

namespace infiniops {

// residual += input, then input = RmsNorm(residual). The norm sees the rounded sum.
struct FusedAddRmsNorm {
  static constexpr const char* kName = "fused_add_rms_norm";

  Tensor input, residual, weight;
  Tensor input_out, residual_out;  // Each has its operand's shape, and mostly its buffer too.
  float epsilon = 0;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Rewritten("input", input, input_out);
    bind.Rewritten("residual", residual, residual_out);
    bind.OptionalInput("weight", weight);
    bind.Option("epsilon", epsilon);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("input", input, 1));
    INFINIOPS_TRY(Expect("residual", residual, input.dtype, input.shape));
    return ExpectNormWeight(weight, input);
  }

  bool empty() const { return input.empty(); }
};

}  // namespace infiniops
