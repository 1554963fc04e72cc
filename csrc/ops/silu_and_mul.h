#pragma once

#include "ops/gated_activation.h"

namespace infiniops {

// out = gate * sigmoid(gate) * up.
struct SiluAndMul : GatedActivation {
  static constexpr const char* kName = "silu_and_mul";

  SiluAndMul() : GatedActivation{Activation::kSilu} {}
};

}  // namespace infiniops
