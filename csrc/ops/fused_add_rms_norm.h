#pragma once

#include "ops/rms_norm.h"

namespace infiniops {

// residual += input, then input = RmsNorm(residual). The norm sees the rounded sum.
struct FusedAddRmsNorm {
  static constexpr const char* kName = "fused_add_rms_norm";

  Tensor input, residual, weight;
  Tensor input_out, residual_out;  // Each has its operand's shape, and mostly its buffer too.
  float epsilon = 0, weight_offset = kNoWeightOffset;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Rewritten("input", input, input_out);
    bind.Rewritten("residual", residual, residual_out);
    bind.OptionalInput("weight", weight);
    bind.Option("epsilon", epsilon);
    bind.OptionWithDefault("weight_offset", weight_offset);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("input", input, 1));
    INFINIOPS_TRY(Expect("residual", residual, input.dtype, input.shape));
    return ExpectNormWeight(weight, weight_offset, input);
  }

  bool empty() const { return input.empty(); }
};

// A plain norm, for a kernel that takes both kinds.
inline FusedAddRmsNorm WithoutResidual(const RmsNorm& op) {
  return {op.input, {}, op.weight, op.out, {}, op.epsilon, op.weight_offset};
}

}  // namespace infiniops
