#pragma once

#include "ops/flash_attn_varlen_func.h"

namespace infiniops {

// The rows of a packed sequence that have gradients: the queries that see a key, and the keys that
// a query sees. Both leave out only leading rows, so AttentionMask::Position holds for them too.
// Either both counts are 0, or neither is.
struct SeenRows {
  int first_query, queries, first_key, keys;

  static INFINIOPS_HOST_DEVICE SeenRows Of(const PackedSequences::Bounds& sequence,
                                           const AttentionMask& mask) {
    const int queries = sequence.queries, keys = sequence.keys;
    if (queries == 0 || keys == 0) return {};
    const int position = AttentionMask::Position(0, queries, keys);
    const int blind = position < -mask.right ? -mask.right - position : 0;
    const int unseen = mask.FirstKey(position);
    return {sequence.first_query + blind, queries - blind, sequence.slots.first_slot + unseen,
            keys - unseen};
  }
};

// The gradients of FlashAttnVarlenFunc on packed keys. `out` and `lse` are that call's results, and
// `dout` and `dlse` their cotangents. With P = exp(score - lse):
//   dv = P' dout        dscore = P * (dout v' - sum(dout * out) + dlse)
//
// Rows outside every SeenRows reach no gradient, whatever any operand holds there, and their own
// gradients are zeros. But they are NaN for the queries and keys of a sequence that is too long,
// and after invalid bounds, for all the rows past those of the last valid sequence.
struct FlashAttnBackward {
  static constexpr const char* kName = "flash_attn_backward";

  FlashAttnVarlenFunc forward;
  Tensor dq, dk, dv, dout, dlse;
  bool deterministic = false;  // Whether the order of a sum must not depend on timing.

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("dq", dq);
    bind.Output("dk", dk);
    bind.Output("dv", dv);
    bind.Input("dout", dout);
    bind.OptionalInput("dlse", dlse);
    bind.Input("q", forward.q);
    bind.Input("k", forward.k);
    bind.Input("v", forward.v);
    bind.Input("out", forward.out);
    bind.Input("lse", forward.lse);
    bind.Input("cu_seqlens_q", forward.cu_seqlens_q);
    bind.Input("cu_seqlens_k", forward.cu_seqlens_k);
    bind.OptionalInput("alibi_slopes", forward.alibi_slopes);
    bind.Option("softmax_scale", forward.softmax_scale);
    bind.Option("softcap", forward.softcap);
    bind.Option("window_left", forward.window_left);
    bind.Option("window_right", forward.window_right);
    bind.Option("max_seqlen_q", forward.max_seqlen_q);
    bind.Option("max_seqlen_k", forward.max_seqlen_k);
    bind.Option("deterministic", deterministic);
  }

  bool empty() const { return dq.empty() && dk.empty(); }

  Status Validate() const {
    const Tensor &q = forward.q, &k = forward.k;
    INFINIOPS_TRY(forward.Validate());
    INFINIOPS_TRY(ExpectDType("k", k, q.dtype));
    INFINIOPS_TRY(Expect("dout", dout, q.dtype, q.shape));
    INFINIOPS_TRY(Expect("dlse", dlse, DType::kFloat32, forward.lse.shape));
    INFINIOPS_TRY(Expect("dq", dq, q.dtype, q.shape));
    INFINIOPS_TRY(Expect("dk", dk, k.dtype, k.shape));
    return Expect("dv", dv, k.dtype, k.shape);
  }
};

}  // namespace infiniops
