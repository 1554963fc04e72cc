// How fused_experts calls its kernels for a single token.
#pragma once

#include "providers/cuda/experts/topk.cuh"

namespace infiniops::cuda::experts {

constexpr int kMostSlotsOfOneToken = 8;

// `gated` has room for a row of each slot.
Status RunOneToken(const FusedExperts& op, const FoldedRouter& router, const Tensor& gated,
                   const Context& context);

}  // namespace infiniops::cuda::experts
