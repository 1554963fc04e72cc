#include "providers/cuda/norm.cuh"

namespace infiniops::cuda {

Status Run(const FusedAddRmsNorm& op, const Context& context) {
  return norm::Normalize<norm::Prologue::kAdd>(op, {}, context);
}

bool Takes(const NormFold&, const Device&) { return true; }

Status Run(const NormFold& fold, const Context& context) {
  return norm::Normalize<norm::Prologue::kNormalizeAndAdd>(fold.norm, fold.branch_norm, context);
}

}  // namespace infiniops::cuda
