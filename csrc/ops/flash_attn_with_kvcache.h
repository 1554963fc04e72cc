#pragma once

#include "ops/attention.h"

namespace infiniops {

// Reads `cache_seqlens`, which may hold anything.
struct CachedSequences {
  static constexpr int kPaddingLength = -1;

  struct Sequence {
    SequenceKind kind;
    int cached_keys, keys;  // Before and after the append. Both 0 unless the kind is normal.
  };

  const int32_t* lengths;  // Null if every sequence is full.
  int batch, capacity, new_keys;
  BlockTable table;

  INFINIOPS_HOST_DEVICE Sequence Get(int sequence) const {
    const int length = lengths ? lengths[sequence] : capacity;
    if (length == kPaddingLength) return {SequenceKind::kPadding, 0, 0};
    if (length < 0 || length > capacity - new_keys) return {SequenceKind::kBad, 0, 0};
    return {SequenceKind::kNormal, length, length + new_keys};
  }

  INFINIOPS_HOST_DEVICE SequenceSlots Slots(int sequence) const {
    return table.Row(sequence, table.present ? 0 : sequence * capacity);
  }
};

// Appends `k` and `v` to a dense or paged cache, if they are given, then attends to the cache.
struct FlashAttnWithKvcache {
  static constexpr const char* kName = "flash_attn_with_kvcache";

  Tensor out, q, k, v, k_cache, v_cache, cache_seqlens, block_table, layer;
  float softmax_scale = 1;
  bool causal = false;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("q", q);
    bind.OptionalInput("k", k);
    bind.OptionalInput("v", v);
    if (k.present) {
      bind.InPlace("k_cache", k_cache);
      bind.InPlace("v_cache", v_cache);
    } else {
      bind.Input("k_cache", k_cache);
      bind.Input("v_cache", v_cache);
    }
    bind.OptionalInput("cache_seqlens", cache_seqlens);
    bind.OptionalInput("block_table", block_table);
    bind.OptionalInput("layer", layer);
    bind.Option("softmax_scale", softmax_scale);
    bind.Option("causal", causal);
  }

  CachedSequences sequences() const {
    const BlockTable table = BlockTable::Of(block_table, k_cache);
    return {cache_seqlens.as<const int32_t>(), static_cast<int>(q.shape[0]),
            table.present ? table.capacity : static_cast<int>(k_cache.shape[-3]),
            k.present ? static_cast<int>(k.shape[1]) : 0, table};
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("q", q, 4, 4));
    INFINIOPS_TRY(Expect("out", out, q.dtype, q.shape));
    INFINIOPS_TRY(ValidateCaches("k_cache", k_cache, "v_cache", v_cache, layer));
    INFINIOPS_TRY(ValidateHeads(q, k_cache));
    const int64_t batch = q.shape[0];
    INFINIOPS_TRY(Expect("cache_seqlens", cache_seqlens, DType::kInt32, {batch}));
    INFINIOPS_TRY(ValidateBlockTable(block_table, batch, k_cache));
    if (!block_table.present && k_cache.shape[-4] < batch) {
      return InvalidArgument("`k_cache` must have a row for each of ", batch, " sequences, got ",
                             k_cache.shape);
    }
    return k.present || v.present ? ValidateAppend() : Status();
  }

  bool empty() const { return out.empty(); }

 private:
  Status ValidateAppend() const {
    if (!k.present || !v.present || !cache_seqlens.present) {
      return InvalidArgument("an append needs all of `k`, `v` and `cache_seqlens`");
    }
    INFINIOPS_TRY(ExpectRank("k", k, 4, 4));
    const Shape shape = {q.shape[0], k.shape[1], k_cache.shape[-2], k_cache.shape[-1]};
    INFINIOPS_TRY(Expect("k", k, q.dtype, shape));
    INFINIOPS_TRY(Expect("v", v, q.dtype, shape));
    if (q.empty() && !k.empty()) return InvalidArgument("an append needs a query, got ", q.shape);
    return ExpectCountFits("the new tokens of a sequence", shape[1]);
  }
};

}  // namespace infiniops
