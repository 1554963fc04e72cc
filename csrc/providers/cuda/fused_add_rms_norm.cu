#include "providers/cuda/norm.cuh"

namespace infiniops::cuda {

Status Run(const FusedAddRmsNorm& op, const Context& context) {
  return norm::Normalize</*kAddsResidual=*/true>(op.input, op.input, op.residual, op.weight,
                                                 op.epsilon, context);
}

}  // namespace infiniops::cuda
