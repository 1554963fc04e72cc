// How both operators call Hopper's attention. kernel.cuh explains the terms.
#pragma once

#include "providers/cuda/attention/hopper/sources.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda::attention::hopper {

struct Call {
  const AttentionOperator& op;
  const Tensor &q, &k, &v;
  TaskBounds bounds;
  int max_pieces = FlashAttnWithKvcache::kMaxSplits;  // Of one tile.
  bool follows_append = false;                        // Whether the call has launched a kernel.
};

// `Source` is PackedSource or CachedSource.
template <class Source>
Status Attend(const Call& call, const Source& source, const Context& context);

inline Status Attend(const FlashAttnVarlenFunc& op, const Context& context) {
  const int64_t heads = op.q.shape[1], kv_heads = op.k.shape[-2], head_size = op.q.shape[2];
  const auto bounds = TaskBounds::OfPacked(op.batch(), op.q.shape[0], op.max_seqlen_q,
                                           op.max_seqlen_k, heads, kv_heads, head_size);
  const PackedSource source{op.sequences(), Divisor::Of(TaskBounds::TileRows(head_size)),
                            static_cast<int>(heads / kv_heads)};
  return Attend({op, op.q, op.k, op.v, bounds}, source, context);
}

}  // namespace infiniops::cuda::attention::hopper
