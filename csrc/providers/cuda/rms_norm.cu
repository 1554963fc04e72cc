#include "providers/cuda/norm.cuh"

namespace infiniops::cuda {

Status Run(const RmsNorm& op, const Context& context) {
  return norm::Normalize</*kAddsResidual=*/false>(op.out, op.input, {}, {}, op.weight, op.epsilon,
                                                  context);
}

}  // namespace infiniops::cuda
