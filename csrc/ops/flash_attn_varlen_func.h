#pragma once

#include "ops/attention.h"

namespace infiniops {

// Reads `cu_seqlens_q` and `cu_seqlens_k`, which may hold anything.
//
// Sequences count up to the first one whose bounds are not valid. The query rows that remain form
// one more sequence, the tail: NaN after invalid bounds, else padding.
struct PackedSequences {
  struct Bounds {
    SequenceKind kind;
    int index, first_query, queries, keys;
    SequenceSlots slots;
  };

  const int32_t* query_bounds;
  const int32_t* key_bounds;
  int batch, total_queries, total_keys;
  int max_queries, max_keys;
  BlockTable table;

  INFINIOPS_HOST_DEVICE bool HasValidBounds(int sequence) const {
    const int query = query_bounds[sequence], query_end = query_bounds[sequence + 1];
    const int key = key_bounds[sequence], key_end = key_bounds[sequence + 1];
    return (sequence > 0 || query == 0) && query <= query_end && query_end <= total_queries &&
           0 <= key && key <= key_end && (table.present || key_end <= total_keys);
  }

  // `sequence` is at most `tail`, the count of leading sequences with valid bounds.
  INFINIOPS_HOST_DEVICE int FirstQuery(int sequence) const {
    return sequence == 0 ? 0 : query_bounds[sequence];
  }

  INFINIOPS_HOST_DEVICE Bounds Get(int sequence, int tail) const {
    const int first_query = FirstQuery(sequence);
    if (sequence == tail) {
      return {tail == batch ? SequenceKind::kPadding : SequenceKind::kBad,
              sequence,
              first_query,
              total_queries - first_query,
              0,
              {}};
    }
    const int queries = query_bounds[sequence + 1] - first_query;
    const int first_key = key_bounds[sequence], keys = key_bounds[sequence + 1] - first_key;
    if (queries > max_queries || keys > max_keys) {
      return {SequenceKind::kBad, sequence, first_query, queries, 0, {}};
    }
    return {SequenceKind::kNormal,         sequence, first_query, queries, keys,
            table.Row(sequence, first_key)};
  }
};

// Attention over packed sequences of queries, with packed or paged keys.
struct FlashAttnVarlenFunc : AttentionOperator {
  static constexpr const char* kName = "flash_attn_varlen_func";

  Tensor k, v, cu_seqlens_q, cu_seqlens_k;
  int64_t max_seqlen_q = 0, max_seqlen_k = 0;

  template <class Binder>
  void Bind(Binder& bind) {
    BindFirst(bind);
    bind.Input("k", k);
    bind.Input("v", v);
    bind.Input("cu_seqlens_q", cu_seqlens_q);
    bind.Input("cu_seqlens_k", cu_seqlens_k);
    BindLast(bind);
    bind.Option("max_seqlen_q", max_seqlen_q);
    bind.Option("max_seqlen_k", max_seqlen_k);
  }

  int64_t batch() const { return cu_seqlens_q.shape[0] - 1; }

  PackedSequences sequences() const {
    const BlockTable table = BlockTable::Of(block_table, k);
    const int64_t total_keys = table.present ? 0 : k.shape[-3];
    const int64_t key_limit = table.present ? table.capacity : total_keys;
    return {cu_seqlens_q.as<const int32_t>(),
            cu_seqlens_k.as<const int32_t>(),
            static_cast<int>(batch()),
            static_cast<int>(q.shape[0]),
            static_cast<int>(total_keys),
            static_cast<int>(std::clamp<int64_t>(max_seqlen_q, 0, q.shape[0])),
            static_cast<int>(std::clamp<int64_t>(max_seqlen_k, 0, key_limit)),
            table};
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("q", q, 3, 3));
    INFINIOPS_TRY(block_table.present ? ValidateCaches("k", k, "v", v, layer) : ValidatePacked());
    INFINIOPS_TRY(ExpectRank("cu_seqlens_q", cu_seqlens_q, 1, 1));
    const Shape bounds = {std::max<int64_t>(batch(), 0) + 1};
    INFINIOPS_TRY(Expect("cu_seqlens_q", cu_seqlens_q, DType::kInt32, bounds));
    INFINIOPS_TRY(Expect("cu_seqlens_k", cu_seqlens_k, DType::kInt32, bounds));
    INFINIOPS_TRY(ExpectCountFits("the batch", batch()));
    return ValidateShared(k, batch());
  }

 private:
  Status ValidatePacked() const {
    INFINIOPS_TRY(ValidateKeysAndValues("k", k, "v", v, layer, 3));
    return ExpectCountFits("the tokens of `k`", k.shape[-3]);
  }
};

}  // namespace infiniops
