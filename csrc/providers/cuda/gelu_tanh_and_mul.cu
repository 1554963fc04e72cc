#include "providers/cuda/gated_activation.cuh"

namespace infiniops::cuda {

Status Run(const GeluTanhAndMul& op, const Context& context) {
  return RunGated<Activation::kGeluTanh>(op, context);
}

}  // namespace infiniops::cuda
