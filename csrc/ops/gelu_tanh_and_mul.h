#pragma once

#include "ops/gated_activation.h"

namespace infiniops {

// out = gate * (1 + tanh(u)) / 2 * up, where u = sqrt(2 / pi) * (gate + 0.044715 * gate^3).
struct GeluTanhAndMul : GatedActivation {
  static constexpr const char* kName = "gelu_tanh_and_mul";

  GeluTanhAndMul() : GatedActivation{Activation::kGeluTanh} {}

  // 1 + tanh(u) cancels for a negative gate, so kernels compute (1 + tanh(u)) / 2 as sigmoid(2u),
  // with 2u = gate * (kLinear + kCubic * gate^2).
  static constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
};

}  // namespace infiniops
