// One warp's part of attention: scores, mask, online softmax and the weighted sum of values.
// Prefill and decode differ only in how they load its operands.
#pragma once

#include "providers/cuda/attention/scores.cuh"
#include "providers/cuda/attention/softmax.cuh"
#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::attention {

// The output accumulators and the softmax state of `kRowTiles` tiles of 16 query rows. K and V are
// in `Cache`, and products in `T`.
template <class T, class Cache, int kDim, int kRowTiles, int kKeys>
struct WarpAttention {
  using Shared = SharedTile<Cache, kDim>;
  using Scores = float[kRowTiles][kKeys / 8][4];
  using Softmax = OnlineSoftmax<kRowTiles>;

  float out[kRowTiles][kDim / 8][4] = {};
  Softmax softmax;
  float lse[kRowTiles][2];  // After Finish.

  // Takes in `kKeys` keys from `first_key` on. `queries(tile, step)` gives a 16x16 block of Q.
  // Unless `masked`, all rows see all these keys.
  template <class Queries, bool kOptions, class QueryOf>
  __device__ __forceinline__ void Attend(Queries queries, Shared keys, Shared values, int first_key,
                                         const HeadScoring<kOptions>& scoring, bool masked,
                                         QueryOf query_of) {
    Scores scores = {};
    MultiplyKeys(scores, queries, keys);
    // The common path scales inside the exponent's multiply-add.
    float scale = scoring.scale;
    if (masked || !scoring.OnlyScales()) scale = scoring.Apply(scores, first_key, query_of);
    softmax.UpdateSoftmax(scores, scale, [&](int tile, int half, float factor) {
      ScaleRow(out[tile], half, factor);
    });
    MultiplyValues(scores, values);
  }

  // A lane's pair of channels in ChannelOrder. From fp8 values, one block of `out` has the lane's
  // two even channels, and the next its two odd ones.
  __device__ __forceinline__ float2 Pair(int tile, int half, int block) const {
    if constexpr (kIsFloat8<Cache>) {
      const int first = block / 2 * 2, column = 2 * half + block % 2;
      return {out[tile][first][column], out[tile][first + 1][column]};
    } else {
      return {out[tile][block][2 * half], out[tile][block][2 * half + 1]};
    }
  }

  // Divides by the totals.
  __device__ __forceinline__ void Finish(bool poisoned, float v_scale) {
    Softmax::ForEachRow([&](int tile, int half) {
      const auto ending = softmax.End(tile, half, poisoned, v_scale);
      lse[tile][half] = ending.lse;
      ScaleRow(out[tile], half, ending.factor);
    });
  }

 private:
  template <class Queries>
  static __device__ __forceinline__ void MultiplyKeys(Scores& scores, Queries queries,
                                                      Shared keys) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      ptx::Fragment q[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) q[tile] = queries(tile, step);
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        const ptx::Fragment k = keys.template LoadB<T>(block, step);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          ptx::Mma<T>(scores[tile][2 * block], q[tile], k.part[0], k.part[1]);
          ptx::Mma<T>(scores[tile][2 * block + 1], q[tile], k.part[2], k.part[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void MultiplyValues(const Scores& weights, Shared values) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::Fragment p[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) p[tile] = AsOperand<T>(weights[tile], step);
#pragma unroll
      for (int block = 0; block < kDim / 16; ++block) {
        const ptx::Fragment v = values.template LoadBTransposed<T>(step, block);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          ptx::Mma<T>(out[tile][2 * block], p[tile], v.part[0], v.part[1]);
          ptx::Mma<T>(out[tile][2 * block + 1], p[tile], v.part[2], v.part[3]);
        }
      }
    }
  }
};

}  // namespace infiniops::cuda::attention
