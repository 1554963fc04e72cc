#include "providers/cuda/gated_activation.cuh"

namespace infiniops::cuda {

Status Run(const SiluAndMul& op, const Context& context) {
  return RunGated<Activation::kSilu>(op, context);
}

}  // namespace infiniops::cuda
