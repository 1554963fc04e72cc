#pragma once

#include "ops/gated_activation.h"

namespace infiniops {

// out = gate * Phi(gate) * up, where Phi is the CDF of the standard normal distribution.
struct GeluAndMul : GatedActivation {
  static constexpr const char* kName = "gelu_and_mul";

  GeluAndMul() : GatedActivation{Activation::kGelu} {}
};

}  // namespace infiniops
