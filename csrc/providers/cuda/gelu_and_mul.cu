#include "providers/cuda/gated_activation.cuh"

namespace infiniops::cuda {

Status Run(const GeluAndMul& op, const Context& context) {
  return RunGated<Activation::kGelu>(op, context);
}

}  // namespace infiniops::cuda
