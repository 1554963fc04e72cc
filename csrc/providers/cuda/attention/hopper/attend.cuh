// How both operators call Hopper's attention. kernel.cuh explains the terms.
#pragma once

#include "providers/cuda/attention/hopper/sources.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda::attention::hopper {

// The operands of one call of Hopper's attention, from either operator.
struct AttendArgs {
  const AttentionOperator& op;
  const Tensor &q, &k, &v;
  TaskBounds bounds;
  EarlyReads early;                                   // Of `layer`, and of what the source reads.
  int max_splits = FlashAttnWithKvcache::kMaxSplits;  // Of one tile.
};

// `Source` is PackedSource or CachedSource.
template <class Source>
Status Attend(const AttendArgs& call, const Source& source, const Context& context);

inline Status Attend(const FlashAttnVarlenFunc& op, const Context& context) {
  const int64_t heads = op.q.shape[1], kv_heads = op.k.shape[-2], head_size = op.q.shape[2];
  const auto bounds = TaskBounds::OfPacked(op.batch(), op.q.shape[0], op.max_seqlen_q,
                                           op.max_seqlen_k, heads, kv_heads, head_size);
  const PackedSource source{op.sequences(), Divisor::Of(TaskBounds::TileRows(head_size)),
                            static_cast<int>(heads / kv_heads)};
  const auto early = EarlyReads::Of(context, op.layer, op.cu_seqlens_q, op.cu_seqlens_k);
  return Attend({op, op.q, op.k, op.v, bounds, early}, source, context);
}

}  // namespace infiniops::cuda::attention::hopper
