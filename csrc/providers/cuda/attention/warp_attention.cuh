// One warp's share of attention: scores, mask, online softmax and the weighted sum of values.
// Prefill and decode differ only in how they feed it.
#pragma once

#include "providers/cuda/attention/scores.cuh"
#include "providers/cuda/ptx/scalar.cuh"
#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::attention {

// What to subtract from scores before Exp2. With no visible key, -inf - -inf would be NaN.
__device__ __forceinline__ float Shift(float largest) {
  return largest == -INFINITY ? 0.0f : largest;
}

// `kRowTiles` tiles of 16 query rows. A lane holds two rows of each, `half` 0 and 1, and the four
// lanes of a quad share those rows' columns. K and V are in `Cache`, and products in `T`.
template <class T, class Cache, int kDim, int kRowTiles, int kKeys>
struct WarpAttention {
  using Shared = SharedTile<Cache, kDim>;
  using Scores = float[kRowTiles][kKeys / 8][4];

  float out[kRowTiles][kDim / 8][4] = {};
  float largest[kRowTiles][2];
  float total[kRowTiles][2] = {};  // This lane's part, until Finish.

  __device__ __forceinline__ WarpAttention() {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) largest[tile][0] = largest[tile][1] = -INFINITY;
  }

  static __device__ __forceinline__ int Row(int tile, int half) {
    return 16 * tile + 8 * half + threadIdx.x % kWarpSize / 4;
  }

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
    if (masked || !scoring.OnlyScales()) {
      scoring.Apply(scores, first_key, query_of);
      scale = 1;
    }
    Softmax(scores, scale);
    MultiplyValues(scores, values);
  }

  // Divides by the totals. `largest` becomes each row's base-2 log-sum-exp, or -inf, and `out`
  // is then in ChannelOrder.
  __device__ __forceinline__ void Finish(bool poisoned, float v_scale) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float sum = total[tile][half];
        sum += __shfl_xor_sync(kFullWarp, sum, 1);
        sum += __shfl_xor_sync(kFullWarp, sum, 2);
        if (poisoned) sum = NAN;
        largest[tile][half] += __log2f(sum);
        Rescale(tile, half, sum == 0 ? 0.0f : __fdividef(v_scale, sum));
        if constexpr (kIsFloat8<Cache>) PairNeighbours(tile, half);
      }
    }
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
          ptx::MultiplyAdd<T>(scores[tile][2 * block], q[tile], k.part[0], k.part[1]);
          ptx::MultiplyAdd<T>(scores[tile][2 * block + 1], q[tile], k.part[2], k.part[3]);
        }
      }
    }
  }

  // Turns scores into weights, and brings what came before to the same reference.
  __device__ __forceinline__ void Softmax(Scores& scores, float scale) {
    // The reference may lag this far behind a row's maximum, so that few tiles rescale the output.
    // Weights then reach 16, which rounds as finely as 1 does.
    constexpr float kSlack = 4;
    float next[kRowTiles][2];
    bool grew = false;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float top = scores[tile][0][2 * half];
#pragma unroll
        for (int i = 1; i < kKeys / 4; ++i) top = fmaxf(top, scores[tile][i / 2][2 * half + i % 2]);
        top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, 1));
        top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, 2));
        next[tile][half] = fmaxf(largest[tile][half], top * scale);
        grew |= next[tile][half] > largest[tile][half] + kSlack;
      }
    }
    if (__any_sync(kFullWarp, grew)) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float factor = ptx::Exp2(largest[tile][half] - Shift(next[tile][half]));
          largest[tile][half] = next[tile][half];
          total[tile][half] *= factor;
          Rescale(tile, half, factor);
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float shift = Shift(largest[tile][half]);
#pragma unroll
        for (int i = 0; i < kKeys / 4; ++i) {
          float& score = scores[tile][i / 2][2 * half + i % 2];
          score = ptx::Exp2(fmaf(score, scale, -shift));
          total[tile][half] += score;
        }
      }
    }
  }

  __device__ __forceinline__ void MultiplyValues(const Scores& weights, Shared values) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      // Two neighbouring blocks of an mma's result are already laid out as an A operand.
      ptx::Fragment p[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float (&block)[4] = weights[tile][2 * step + i / 2];
          p[tile].part[i] = PackPair<T>(block[i % 2 * 2], block[i % 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int block = 0; block < kDim / 16; ++block) {
        const ptx::Fragment v = values.template LoadBTransposed<T>(step, block);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          ptx::MultiplyAdd<T>(out[tile][2 * block], p[tile], v.part[0], v.part[1]);
          ptx::MultiplyAdd<T>(out[tile][2 * block + 1], p[tile], v.part[2], v.part[3]);
        }
      }
    }
  }

  // From fp8 values, one block has a lane's two even channels, and the next its two odd ones.
  __device__ __forceinline__ void PairNeighbours(int tile, int half) {
#pragma unroll
    for (int block = 0; block < kDim / 8; block += 2) {
      const float even = out[tile][block][2 * half + 1];
      out[tile][block][2 * half + 1] = out[tile][block + 1][2 * half];
      out[tile][block + 1][2 * half] = even;
    }
  }

  __device__ __forceinline__ void Rescale(int tile, int half, float factor) {
#pragma unroll
    for (int block = 0; block < kDim / 8; ++block) {
      out[tile][block][2 * half] *= factor;
      out[tile][block][2 * half + 1] *= factor;
    }
  }
};

}  // namespace infiniops::cuda::attention
