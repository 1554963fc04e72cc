#include "providers/cuda/norm.cuh"

namespace infiniops::cuda {

Status Run(const FusedAddRmsNorm& op, const Context& context) {
  return norm::Normalize</*kAddsResidual=*/true>(op.input_out, op.input, op.residual,
                                                 op.residual_out, op.weight, op.epsilon, context);
}

}  // namespace infiniops::cuda
