#include "providers/cpu/gated_activation.h"

namespace infiniops::cpu {

Status Run(const SiluAndMul& op, const Context& context) {
  return RunGated(op, context,
                  [](Floats gate) INFINIOPS_INLINE { return gate / (1.0f + Exp(-gate)); });
}

}  // namespace infiniops::cpu
