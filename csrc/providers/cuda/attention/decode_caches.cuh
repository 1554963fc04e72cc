// The caches of a decode call, its new tokens, and the RoPE tables for its queries and new keys.
#pragma once

#include "providers/cuda/attention/folded_heads.cuh"
#include "providers/cuda/float8.cuh"

namespace infiniops::cuda::attention {

// The operands `rotary_cos` and `rotary_sin`, and how they are applied.
template <class T>
struct RotaryTables {
  using Values = Packet<T, kPacketChannels>;

  const T *cosines, *sines;
  int64_t cosine_stride, sine_stride;
  int pairs;  // 0 if there are no tables.
  bool interleaved;
  int query_step;

  static RotaryTables Of(const FlashAttnWithKvcache& op) {
    if (!op.rotary_cos.present) return {};
    return {op.rotary_cos.as<const T>(),
            op.rotary_sin.as<const T>(),
            op.rotary_cos.stride(0),
            op.rotary_sin.stride(0),
            static_cast<int>(op.rotary_cos.shape[1]),
            op.rotary_interleaved,
            op.query_position_step()};
  }

  // Returns one packet of `head` after RoPE. The other channel of each pair is loaded on its own,
  // since it may lie anywhere in the head.
  __device__ __forceinline__ Values Rotated(const T* head, int packet, int position) const {
    Values values = Values::Load(head, packet);
    if (packet * kPacketChannels >= 2 * pairs) return values;
    const T *cosine = cosines + position * cosine_stride, *sine = sines + position * sine_stride;
    // In two rounds: all those addresses at once would take registers from decode's main loop.
    constexpr int kHalf = kPacketChannels / 2;
#pragma unroll 1
    for (int first = 0; first < kPacketChannels; first += kHalf) {
      const Values given = values;
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        const int own = packet * kPacketChannels + first + i, channel = min(own, 2 * pairs - 1);
        const bool is_second = interleaved ? channel % 2 : channel >= pairs;
        const int pair = interleaved ? channel / 2 : channel - is_second * pairs;
        const int gap = interleaved ? 1 : pairs;
        const float partner = static_cast<float>(head[is_second ? channel - gap : channel + gap]);
        const float rotated = given[i] * static_cast<float>(cosine[pair]) +
                              (is_second ? partner : -partner) * static_cast<float>(sine[pair]);
        // The halves trade places in each round.
        values.values[i] = given.values[kHalf + i];
        values.values[kHalf + i] = own == channel ? static_cast<T>(rotated) : given.values[i];
      }
    }
    return values;
  }

  __device__ __forceinline__ Values RotatedQuery(const T* head, int packet, int length,
                                                 int token) const {
    return Rotated(head, packet, length + token * query_step);
  }
};

// The K and V caches, and the new tokens to append to them.
template <class T, class Cache>
struct DecodeCaches {
  SlotArray<Cache> k, v;
  SlotArray<T> new_k, new_v;  // Their layer index is the sequence.
  RotaryTables<T> rotary;

  static DecodeCaches Of(const FlashAttnWithKvcache& op) {
    // With no token it is left null, or the loader would prefetch one.
    const auto added = [](const Tensor& tokens) {
      return SlotArray<T>::Of(tokens.empty() ? Tensor{} : tokens, true);
    };
    return {SlotArray<Cache>::Of(op.k_cache, op.layer.present),
            SlotArray<Cache>::Of(op.v_cache, op.layer.present), added(op.k), added(op.v),
            RotaryTables<T>::Of(op)};
  }

  // One packet of a token's key and one of its value, in the cache's dtype.
  struct StoredToken {
    Packet<Cache, kPacketChannels> k, v;
  };

  // One packet of a sequence's new token, as the caches hold it. `length` is before the append.
  __device__ __forceinline__ StoredToken NewToken(int sequence, int length, int token, int head,
                                                  int packet, const Scoring& scoring) const {
    const auto value = Packet<T, kPacketChannels>::Load(new_v.At(sequence, token, head), packet);
    const auto key = rotary.Rotated(new_k.At(sequence, token, head), packet, length + token);
    return AsInCaches(key, value, head, scoring);
  }

  static __device__ __forceinline__ StoredToken AsInCaches(const Packet<T, kPacketChannels>& key,
                                                           const Packet<T, kPacketChannels>& value,
                                                           int head, const Scoring& scoring) {
    return {AsStored<Cache>(key, scoring.k_scale[head]),
            AsStored<Cache>(value, scoring.v_scale[head])};
  }

  __device__ __forceinline__ void Store(const StoredToken& stored, int layer, int slot, int head,
                                        int packet) const {
    stored.k.Store(k.At(layer, slot, head), packet);
    stored.v.Store(v.At(layer, slot, head), packet);
  }
};

}  // namespace infiniops::cuda::attention
