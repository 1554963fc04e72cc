#pragma once

#include "ops/attention.h"

namespace infiniops {

// Reads `cache_seqlens`, `cache_batch_idx` and `cache_leftpad`, which may hold anything.
struct CachedSequences {
  static constexpr int kPaddingLength = -1;

  // Keys count from the end of the left pad. Only a normal sequence has any.
  struct Lengths {
    SequenceKind kind;
    int length;             // Before the append, with the pad: the first new token's position.
    int first_key;          // The first that is seen or stored.
    int cached_keys, keys;  // Before and after the append.
    int first_slot;         // In a dense cache.
  };

  const int32_t *lengths, *rows, *pads;  // Each may be null.
  int batch, capacity, queries, new_keys;
  unsigned row_limit;
  int max_length;  // What leaves room for the append, in the cache and in the rotary tables.
  AttentionMask mask;
  BlockTable table;

  // There is no branch, so that a GPU can overlap the loads of several sequences.
  INFINIOPS_HOST_DEVICE Lengths Get(int sequence) const {
    const int given_length = lengths ? lengths[sequence] : capacity;
    const int given_pad = pads ? pads[sequence] : 0;
    const unsigned row = rows ? rows[sequence] : sequence;
    const bool normal = (given_pad >= 0) & (given_pad <= given_length) &
                        (given_length <= max_length) & (row < row_limit);
    const int length = normal ? given_length : 0, pad = normal ? given_pad : 0;
    const int cached_keys = length - pad, keys = normal ? cached_keys + new_keys : 0;
    const int first_seen = mask.FirstKey(AttentionMask::Position(0, queries, keys));
    const SequenceKind otherwise =
        given_length == kPaddingLength ? SequenceKind::kPadding : SequenceKind::kBad;
    return {normal ? SequenceKind::kNormal : otherwise,
            length,
            first_seen < cached_keys ? first_seen : cached_keys,
            cached_keys,
            keys,
            static_cast<int>(row * capacity + pad)};
  }

  INFINIOPS_HOST_DEVICE SequenceSlots Slots(int index, const Lengths& sequence) const {
    return table.Row(index, sequence.first_slot);
  }
};

// Appends `k` and `v` to a dense or paged cache, if they are given, then attends to the cache.
struct FlashAttnWithKvcache : AttentionOperator {
  static constexpr const char* kName = "flash_attn_with_kvcache";
  static constexpr int kMaxSplits = 128;

  Tensor k, v, k_cache, v_cache, rotary_cos, rotary_sin;
  Tensor cache_seqlens, cache_batch_idx, cache_leftpad;
  bool rotary_interleaved = true;
  int64_t num_splits = 0;

  template <class Binder>
  void Bind(Binder& bind) {
    BindFirst(bind);
    bind.OptionalInput("k", k);
    bind.OptionalInput("v", v);
    if (k.present) {
      bind.InPlace("k_cache", k_cache);
      bind.InPlace("v_cache", v_cache);
    } else {
      bind.Input("k_cache", k_cache);
      bind.Input("v_cache", v_cache);
    }
    bind.OptionalInput("rotary_cos", rotary_cos);
    bind.OptionalInput("rotary_sin", rotary_sin);
    bind.OptionalInput("cache_seqlens", cache_seqlens);
    bind.OptionalInput("cache_batch_idx", cache_batch_idx);
    bind.OptionalInput("cache_leftpad", cache_leftpad);
    BindLast(bind);
    bind.OptionalInput("tree_mask", tree_mask);
    bind.Option("rotary_interleaved", rotary_interleaved);
    bind.Option("num_splits", num_splits);
  }

  // How far apart the rotary positions of a sequence's queries are.
  int query_position_step() const { return window_left >= 0 || window_right >= 0; }

  CachedSequences sequences() const {
    const BlockTable table = BlockTable::Of(block_table, k_cache);
    const int capacity = table.present ? table.capacity : static_cast<int>(k_cache.shape[-3]);
    const int queries = q.shape[1], new_keys = k.present ? k.shape[1] : 0;
    int64_t max_length = capacity - new_keys;
    if (rotary_cos.present) {
      const int span = std::max(new_keys, query_position_step() ? queries : 1);
      max_length = std::min(max_length, rotary_cos.shape[0] - span);
    }
    return {cache_seqlens.as<const int32_t>(),
            cache_batch_idx.as<const int32_t>(),
            cache_leftpad.as<const int32_t>(),
            static_cast<int>(q.shape[0]),
            capacity,
            queries,
            new_keys,
            static_cast<unsigned>(table.present ? q.shape[0] : k_cache.shape[-4]),
            static_cast<int>(max_length),
            mask(),
            table};
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("q", q, 4, 4));
    INFINIOPS_TRY(ValidateCaches("k_cache", k_cache, "v_cache", v_cache, layer));
    INFINIOPS_TRY(ValidateShared(k_cache, q.shape[0]));
    INFINIOPS_TRY(ValidateLayout());
    if (!InRange(num_splits, kMaxSplits + 1)) {
      return InvalidArgument("`num_splits` must be from 0 to ", kMaxSplits, ", got ", num_splits);
    }
    if (tree_mask.present) INFINIOPS_TRY(ValidateTree());
    if (k.present || v.present) INFINIOPS_TRY(ValidateAppend());
    return rotary_cos.present || rotary_sin.present ? ValidateRotary() : Status();
  }

 private:
  Status ValidateLayout() const {
    const int64_t batch = q.shape[0];
    INFINIOPS_TRY(Expect("cache_seqlens", cache_seqlens, DType::kInt32, {batch}));
    INFINIOPS_TRY(Expect("cache_batch_idx", cache_batch_idx, DType::kInt32, {batch}));
    INFINIOPS_TRY(Expect("cache_leftpad", cache_leftpad, DType::kInt32, {batch}));
    if (block_table.present && (cache_batch_idx.present || cache_leftpad.present)) {
      return InvalidArgument(
          "`cache_batch_idx` and `cache_leftpad` are for a dense cache, got `block_table` too");
    }
    if (!block_table.present && !cache_batch_idx.present && k_cache.shape[-4] < batch) {
      return InvalidArgument("`k_cache` must have a row for each of ", batch, " sequences, got ",
                             k_cache.shape);
    }
    return {};
  }

  Status ValidateTree() const {
    const int64_t batch = q.shape[0], queries = q.shape[1];
    if (queries > TreeMask::kMaxQueries) {
      return InvalidArgument("`tree_mask` is for up to ", TreeMask::kMaxQueries, " queries, got ",
                             queries);
    }
    if (window_left >= 0 || window_right >= 0 || alibi_slopes.present || rotary_cos.present) {
      return InvalidArgument("`tree_mask` excludes a window, `alibi_slopes` and `rotary_cos`");
    }
    return Expect("tree_mask", tree_mask, DType::kBytes1,
                  tree_mask.rank() == 3 ? Shape{batch, queries, queries} : Shape{queries, queries});
  }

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

  Status ValidateRotary() const {
    if (!rotary_cos.present || !rotary_sin.present || !k.present) {
      return InvalidArgument("rotary needs all of `rotary_cos`, `rotary_sin` and new keys in `k`");
    }
    INFINIOPS_TRY(ExpectFloats("rotary_cos", rotary_cos, 2, 2));
    INFINIOPS_TRY(ExpectDType("rotary_cos", rotary_cos, q.dtype));
    INFINIOPS_TRY(Expect("rotary_sin", rotary_sin, q.dtype, rotary_cos.shape));
    if (rotary_cos.shape[1] == 0 || 2 * rotary_cos.shape[1] > q.shape[-1]) {
      return InvalidArgument("`rotary_cos` must have from 1 to ", q.shape[-1] / 2, " columns, got ",
                             rotary_cos.shape);
    }
    return ExpectCountFits("the rows of `rotary_cos`", rotary_cos.shape[0]);
  }
};

}  // namespace infiniops
