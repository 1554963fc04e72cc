#include "providers/cpu/gated_activation.h"

namespace infiniops::cpu {

Status Run(const GeluTanhAndMul& op, const Context& context) {
  return RunGated(op, context, [](Floats gate) INFINIOPS_INLINE {
    const Floats logit = gate * (GeluTanhAndMul::kLinear + GeluTanhAndMul::kCubic * gate * gate);
    return gate / (1.0f + Exp(-logit));
  });
}

}  // namespace infiniops::cpu
