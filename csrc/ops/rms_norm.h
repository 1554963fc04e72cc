#pragma once

#include <cmath>

#include "common/expect.h"

namespace infiniops {

// The offset that changes no weight. Adding +0 would change the sign of a weight of -0.
constexpr float kNoWeightOffset = -0.0f;

inline bool IsWeightOffset(float offset) { return offset != 0 || !std::signbit(offset); }

// A norm's weight has the dtype of its input, or is float32.
inline Status ExpectNormWeight(const Tensor& weight, float offset, const Tensor& input) {
  if (!weight.present && IsWeightOffset(offset)) {
    return InvalidArgument("`weight_offset` needs a `weight`, got ", offset, " and none");
  }
  if (weight.present && weight.dtype != input.dtype && weight.dtype != DType::kFloat32) {
    return InvalidArgument("`weight` must be ", input.dtype,
                           input.dtype == DType::kFloat32 ? "" : " or float32", ", got ",
                           weight.dtype);
  }
  return Expect("weight", weight, weight.dtype, {input.shape[-1]});
}

// Whether a 16-bit input has a float32 weight.
inline bool HasWiderWeight(const Tensor& weight, const Tensor& input) {
  return weight.present && weight.dtype != input.dtype;
}

// out = input * rsqrt(mean(input^2) + epsilon) * (weight + weight_offset), over the last axis and
// in float32. Only `fuse` sets the offset.
struct RmsNorm {
  static constexpr const char* kName = "rms_norm";

  Tensor out, input, weight;
  float epsilon = 0, weight_offset = kNoWeightOffset;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("input", input);
    bind.OptionalInput("weight", weight);
    bind.Option("epsilon", epsilon);
    bind.OptionWithDefault("weight_offset", weight_offset);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("input", input, 1));
    INFINIOPS_TRY(ExpectNormWeight(weight, weight_offset, input));
    return Expect("out", out, input.dtype, input.shape);
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
