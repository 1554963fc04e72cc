// The folded norm and RoPE, for a lane that applies the same factors to several heads.
#pragma once

#include "providers/cuda/attention/folded_heads.cuh"

namespace infiniops::cuda::attention {

// Normalises and rotates one lane's packet of each of its heads. The whole warp calls each member.
template <class T>
class LaneRotation {
 public:
  __device__ __forceinline__ LaneRotation(const FoldedHeads<T>& folded, HeadKind kind,
                                          const typename FoldedHeads<T>::HeadFactors& factors,
                                          int packet, int head_lanes)
      : folded_(folded), norm_(folded.norms[kind]), head_lanes_(head_lanes) {
    const int half_packets = folded.pairs / kPacketChannels;
    const bool is_neox = folded.is_neox, is_second = packet >= half_packets;
    rotates_ = packet < 2 * half_packets || !factors.has_position;
    partner_lane_ = threadIdx.x % kWarpSize + (is_second ? -half_packets : half_packets);
#pragma unroll
    for (int i = 0; i < kPacketChannels; ++i) {
      const float cosine = is_neox ? factors.cosines[i / 4][i % 4] : factors.cosines[0][i / 2];
      const float sine = is_neox ? factors.sines[i / 4][i % 4] : factors.sines[0][i / 2];
      cosines_[i] = factors.has_position ? cosine : NAN;
      sines_[i] = sine * ((is_neox ? is_second : i % 2) ? folded.sine_sign : -folded.sine_sign);
      weights_[i] = norm_.weight ? factors.weight[i] + norm_.weight_offset : 1.0f;
    }
  }

  // A lane past the end of the head must pass zeros.
  __device__ __forceinline__ void Normalize(uint32_t (&words)[4]) const {
    if (!norm_.present) return;
    float squares = 0;
#pragma unroll
    for (const uint32_t word : words) {
      const float2 pair = UnpackPair<T>(word);
      squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
    }
#pragma unroll
    for (int gap = kWarpSize / 2; gap > 0; gap /= 2) {
      const float other = __shfl_xor_sync(kFullWarp, squares, gap);
      if (gap < head_lanes_) squares += other;
    }
    const float scale = rsqrtf(squares / static_cast<float>(folded_.head_size) + norm_.epsilon);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = UnpackPair<T>(words[i]);
      words[i] =
          PackPair<T>(pair.x * scale * weights_[2 * i], pair.y * scale * weights_[2 * i + 1]);
    }
  }

  __device__ __forceinline__ void Rotate(uint32_t (&words)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t across = __shfl_sync(kFullWarp, words[i], partner_lane_);
      const uint32_t swapped = __byte_perm(words[i], 0, 0x1032);
      const float2 own = UnpackPair<T>(words[i]);
      const float2 partner = UnpackPair<T>(folded_.is_neox ? across : swapped);
      const uint32_t rotated =
          PackPair<T>(own.x * cosines_[2 * i] + partner.x * sines_[2 * i],
                      own.y * cosines_[2 * i + 1] + partner.y * sines_[2 * i + 1]);
      if (rotates_) words[i] = rotated;
    }
  }

 private:
  const FoldedHeads<T>& folded_;
  const typename FoldedHeads<T>::HeadNorm& norm_;
  int head_lanes_, partner_lane_;
  bool rotates_;  // A bad position has NaN for its cosines, and spoils the whole head.
  float cosines_[kPacketChannels], sines_[kPacketChannels], weights_[kPacketChannels];
};

}  // namespace infiniops::cuda::attention
