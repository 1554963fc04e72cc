#include "providers/cpu/gated_activation.h"
#include "providers/cpu/simd/functions.h"

namespace infiniops::cpu {

Status Run(const GeluAndMul& op, const Context& context) {
  return RunGated(op, context, [](Floats gate) INFINIOPS_INLINE { return gate * NormalCdf(gate); });
}

}  // namespace infiniops::cpu
