// The Q and K norms and RoPE, where `fuse` folds them into another kernel.
#pragma once

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::attention {

constexpr int kPacketChannels = 8;

// Whether a head belongs to Q or to K.
enum HeadKind { kQueryHead, kKeyHead };

inline Tensor WeightOf(const std::optional<RmsNorm>& norm) {
  return norm ? norm->weight : Tensor{};
}

// `q` and `k` are the heads before the norms.
inline bool CanFoldHeads(const HeadSteps& steps, const Tensor& q, const Tensor& k) {
  const RotaryEmbedding& rotary = steps.rotary;
  const Rows<const int32_t> positions = rotary.positions.rows<const int32_t>(0);
  const Tensor& table = rotary.cos_sin_cache;
  return rotary.rope_dim_offset == 0 && rotary.pairs() % kPacketChannels == 0 &&
         table.dtype == DType::kFloat32 && positions.levels == 1 &&
         std::max(positions.strides[0], table.stride(0)) <= INT_MAX &&
         FitWholePackets(table, q, k, WeightOf(steps.q_norm), WeightOf(steps.k_norm));
}

// The operands of the folded norms and RoPE.
template <class T>
struct FoldedHeads {
  using Values = Packet<T, kPacketChannels>;

  // The RMSNorm of Q's or K's heads.
  struct HeadNorm {
    bool present;
    float epsilon, weight_offset;
    const T* weight;  // May be null.
  };

  const int32_t* positions;  // Null if nothing is folded.
  int position_stride, tokens;
  const float* table;
  int64_t table_rows;
  int table_stride, pairs, head_size;
  bool is_neox;
  float sine_sign;
  HeadNorm norms[2];  // By HeadKind.

  // `tokens` counts those of one sequence.
  static FoldedHeads Of(const HeadSteps& fold, int64_t tokens) {
    const RotaryEmbedding& rotary = fold.rotary;
    const auto norm = [](const std::optional<RmsNorm>& op) {
      return op ? HeadNorm{true, op->epsilon, op->weight_offset, op->weight.as<const T>()}
                : HeadNorm{};
    };
    return {rotary.positions.as<const int32_t>(),
            static_cast<int>(rotary.positions.rows<const int32_t>(0).strides[0]),
            static_cast<int>(tokens),
            rotary.cos_sin_cache.as<const float>(),
            rotary.cos_sin_cache.shape[0],
            static_cast<int>(rotary.cos_sin_cache.stride(0)),
            static_cast<int>(rotary.pairs()),
            static_cast<int>(rotary.head_size),
            rotary.is_neox,
            rotary.inverse ? -1.0f : 1.0f,
            {norm(fold.q_norm), norm(fold.k_norm)}};
  }

  // The cosines, sines and norm weights for one lane's packet of a head. They may be loaded before
  // the wait for the previous kernel.
  struct HeadFactors {
    Packet<float, 4> cosines[2], sines[2];
    Values weight;
    bool is_read, has_position;
  };

  __device__ __forceinline__ HeadFactors Load(HeadKind kind, int sequence, int token, int packet,
                                              bool is_read) const {
    const int half_packets = pairs / kPacketChannels;
    const int position =
        is_read ? positions[int64_t{sequence * tokens + token} * position_stride] : 0;
    HeadFactors factors = {};
    factors.is_read = is_read, factors.has_position = InRange(position, table_rows);
    if (is_read && norms[kind].weight) factors.weight = Values::Load(norms[kind].weight, packet);
    if (is_read && factors.has_position && packet < 2 * half_packets) {
      const int pair =
          is_neox ? (packet - (packet >= half_packets) * half_packets) * 8 : packet * 4;
      const float* const angles = table + int64_t{position} * table_stride + pair;
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        factors.cosines[part] = Packet<float, 4>::Load(angles, is_neox * part);
        factors.sines[part] = Packet<float, 4>::Load(angles + pairs, is_neox * part);
      }
    }
    return factors;
  }

  // Applies the norm and RoPE to a packet. The whole warp calls it, with `kPackets` lanes a head.
  // Packets that are not read must be zeros, and stay so.
  template <int kPackets>
  __device__ __forceinline__ Values Apply(HeadKind kind, const HeadFactors& factors,
                                          Values values) const {
    const HeadNorm& norm = norms[kind];
    const auto& [cosines, sines, weight, is_read, has_position] = factors;
    const int packet = threadIdx.x % kPackets, half_packets = pairs / kPacketChannels;
    const bool is_second = packet >= half_packets, rotates = is_read && packet < 2 * half_packets;
    if (norm.present) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kPacketChannels; ++i) squares += values[i] * values[i];
#pragma unroll
      for (int gap = kPackets / 2; gap > 0; gap /= 2)
        squares += __shfl_xor_sync(kFullWarp, squares, gap);
      const float scale =
          is_read ? rsqrtf(squares / static_cast<float>(head_size) + norm.epsilon) : 0;
#pragma unroll
      for (int i = 0; i < kPacketChannels; ++i)
        values.Set(i, values[i] * scale * (norm.weight ? weight[i] + norm.weight_offset : 1.0f));
    }

    uint4 words = BitCast<uint4>(values);
    for (uint32_t* word : {&words.x, &words.y, &words.z, &words.w}) {
      *word = __shfl_sync(kFullWarp, *word, packet + (is_second ? -half_packets : half_packets),
                          kPackets);
    }
    const Values own = values, across = BitCast<Values>(words);
#pragma unroll
    for (int i = 0; i < kPacketChannels; ++i) {
      const float cosine = is_neox ? cosines[i / 4][i % 4] : cosines[0][i / 2];
      const float sine = sine_sign * (is_neox ? sines[i / 4][i % 4] : sines[0][i / 2]);
      const float partner = is_neox ? across[i] : own[i ^ 1];
      if (rotates)
        values.Set(i,
                   own[i] * cosine + ((is_neox ? is_second : i % 2) ? partner : -partner) * sine);
      if (is_read && !has_position) values.Set(i, NAN);
    }
    return values;
  }
};

}  // namespace infiniops::cuda::attention
