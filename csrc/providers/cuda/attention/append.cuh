// Appends new tokens to the cache and applies RoPE to the queries, ahead of an attention kernel
// that only reads.
#pragma once

#include "providers/cuda/attention/decode_caches.cuh"
#include "providers/cuda/attention/operands.cuh"
#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda::attention {

// The ForEach body of the append. Each sequence has a row for each new token, and then one for each
// query token. A column is a packet of one head.
template <class T, class Cache>
struct AppendBody {
  CachedSequences sequences;
  DecodeCaches<T, Cache> caches;
  SlotArray<T> queries, rotated_queries;
  Scoring scoring;
  LayerIndex layer_index;
  Divisor tokens, packets;
  int kv_heads;

  __device__ __forceinline__ void operator()(int64_t row, int64_t column) const {
    const int index = tokens.Quotient(row), token = tokens.Remainder(row);
    const int head = packets.Quotient(column), packet = packets.Remainder(column);
    const auto sequence = sequences.Get(index);
    const int layer = layer_index.Read();
    if (sequence.kind != SequenceKind::kNormal || layer == LayerIndex::kBad) return;
    if (const int query = token - sequences.new_keys; query >= 0) {
      caches.rotary.RotatedQuery(queries.At(index, query, head), packet, sequence.length, query)
          .Store(rotated_queries.At(index, query, head), packet);
    } else if (head < kv_heads) {
      const int slot = sequences.Slots(index, sequence).Find(sequence.cached_keys + token);
      if (slot == SequenceSlots::kBad) return;
      caches.Store(caches.NewToken(index, sequence.length, token, head, packet, scoring), layer,
                   slot, head, packet);
    }
  }
};

// `rotated_queries` is absent if there is no rotary.
template <bool kFloat8>
Status Append(const FlashAttnWithKvcache& op, const Tensor& rotated_queries,
              const Context& context) {
  const auto launch = [&](auto type, auto cache, auto) {
    using T = typename decltype(type)::type;
    using Cache = typename decltype(cache)::type;
    const int kv_heads = op.k.shape[2], packets = op.q.shape[3] / kPacketChannels;
    const int64_t tokens = op.k.shape[1] + (rotated_queries.present ? op.q.shape[1] : 0);
    INFINIOPS_TRY(ExpectCountFits("the new tokens and the queries", op.q.shape[0] * tokens));
    INFINIOPS_TRY(ExpectCountFits("the channels of a token", op.q.shape[2] * op.q.shape[3]));
    const AppendBody<T, Cache> body{op.sequences(),
                                    DecodeCaches<T, Cache>::Of(op),
                                    SlotArray<T>::Of(op.q, true),
                                    SlotArray<T>::Of(rotated_queries, true),
                                    op.scoring(),
                                    LayerOf(op.layer, op.k_cache),
                                    Divisor::Of(tokens),
                                    Divisor::Of(packets),
                                    kv_heads};
    const int64_t heads = rotated_queries.present ? op.q.shape[2] : kv_heads;
    return ForEach</*blocks=*/2>(context, op.q.shape[0] * tokens, heads * packets, body);
  };
  return DispatchAttention<kFloat8>(launch, op.q, op.k_cache, op.v_cache, op.out, op.k, op.v);
}

}  // namespace infiniops::cuda::attention
