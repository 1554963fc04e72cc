// The arithmetic of the gated activations, for their own kernels and for a gemm that folds one in.
#pragma once

#include "ops/gelu_tanh_and_mul.h"

namespace infiniops::cuda {

// value * sigmoid(logit). Where exp overflows the quotient is a zero, which is right. The fast
// forms are some units off in float32's last place, far below a 16-bit type's.
template <class T>
__device__ __forceinline__ float TimesSigmoid(float value, float logit) {
  return sizeof(T) == 2 ? __fdividef(value, 1.0f + __expf(-logit)) : value / (1.0f + expf(-logit));
}

// activation(gate) * up, for a result of type T.
template <class T>
__device__ __forceinline__ float Gated(Activation activation, float gate, float up) {
  if (__builtin_expect(activation == Activation::kGelu, false)) {
    // Through erfc, since 1 + erf cancels for a negative gate.
    constexpr float kSqrtHalf = 0.707106781f;
    return up * (gate * (0.5f * erfcf(-kSqrtHalf * gate)));
  }
  const float slope = fmaf(GeluTanhAndMul::kCubic * gate, gate, GeluTanhAndMul::kLinear);
  return up * TimesSigmoid<T>(gate, activation == Activation::kSilu ? gate : gate * slope);
}

}  // namespace infiniops::cuda
