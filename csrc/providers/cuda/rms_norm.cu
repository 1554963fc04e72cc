#include "providers/cuda/norm.cuh"

namespace infiniops::cuda {

Status Run(const RmsNorm& op, const Context& context) {
  return norm::Normalize<norm::Prologue::kNone>(WithoutResidual(op), {}, context);
}

}  // namespace infiniops::cuda
