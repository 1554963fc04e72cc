// The online softmax of a warp's query rows.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/ptx/mma.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::attention {

// What to subtract from scores before Exp2. With no visible key, -inf - -inf would be NaN.
__device__ __forceinline__ float Shift(float row_max) {
  return row_max == -INFINITY ? 0.0f : row_max;
}

// The running maximum and sum of `kRowTiles` tiles of 16 query rows. A lane holds two rows of each,
// `half` 0 and 1, and the four lanes of a quad share those rows' columns.
template <int kRowTiles>
struct OnlineSoftmax {
  float row_max[kRowTiles][2];
  float row_sum[kRowTiles][2] = {};  // This lane's part.

  __device__ __forceinline__ OnlineSoftmax() {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) row_max[tile][0] = row_max[tile][1] = -INFINITY;
  }

  static __device__ __forceinline__ int Row(int tile, int half) {
    return 16 * tile + 8 * half + threadIdx.x % kWarpSize / 4;
  }

  // Replaces `scores` by the weights 2^(scores * scale - row_max). If that raises `row_max`, the
  // whole warp calls `rescale(tile, half, factor)` for the output that it has summed so far.
  template <int kBlocks, class Rescale>
  __device__ __forceinline__ void UpdateSoftmax(float (&scores)[kRowTiles][kBlocks][4], float scale,
                                                Rescale rescale) {
    // Lazy rescaling: `row_max` may lag this far behind the true maximum, so that few tiles rescale
    // the output. Weights then reach 16, which rounds with the same relative error as 1.
    constexpr float kSlack = 4;
    float tops[kRowTiles][2];
    bool grew = false;
    ForEachRow([&](int tile, int half) {
      float even = scores[tile][0][2 * half], odd = scores[tile][0][2 * half + 1];
#pragma unroll
      for (int block = 1; block < kBlocks; ++block) {
        even = fmaxf(even, scores[tile][block][2 * half]);
        odd = fmaxf(odd, scores[tile][block][2 * half + 1]);
      }
      tops[tile][half] = fmaxf(even, odd) * scale;
      grew |= tops[tile][half] > row_max[tile][half] + kSlack;
    });
    if (__any_sync(kFullWarp, grew)) {
      ForEachRow([&](int tile, int half) {
        float top = fmaxf(row_max[tile][half], tops[tile][half]);
        top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, 1));
        top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, 2));
        const float factor = ptx::Exp2(row_max[tile][half] - Shift(top));
        row_max[tile][half] = top;
        row_sum[tile][half] *= factor;
        rescale(tile, half, factor);
      });
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ForEachRow([&](int tile, int half) {
#pragma unroll
        for (int i = 2 * half; i < 2 * half + 2; ++i) {
          float& score = scores[tile][block][i];
          score = ptx::Exp2(fmaf(score, scale, -Shift(row_max[tile][half])));
          row_sum[tile][half] += score;
        }
      });
    }
  }

  __device__ __forceinline__ float RowSum(int tile, int half, bool poisoned) const {
    float sum = row_sum[tile][half];
    sum += __shfl_xor_sync(kFullWarp, sum, 1);
    sum += __shfl_xor_sync(kFullWarp, sum, 2);
    return poisoned ? NAN : sum;
  }

  // What the softmax gives for a row after its last key.
  struct RowResult {
    float lse;     // In base 2, and -inf if the row saw no key.
    float factor;  // For the row's weighted sum of values.
  };

  __device__ __forceinline__ RowResult End(int tile, int half, bool poisoned, float v_scale) const {
    const float sum = RowSum(tile, half, poisoned);
    return {row_max[tile][half] + __log2f(sum), sum == 0 ? 0.0f : __fdividef(v_scale, sum)};
  }

  template <class Callback>
  static __device__ __forceinline__ void ForEachRow(Callback callback) {
#pragma unroll
    for (int row = 0; row < 2 * kRowTiles; ++row) callback(row / 2, row % 2);
  }
};

// Two neighbouring blocks of a product's result are already laid out as an A operand.
template <class T, int kBlocks>
__device__ __forceinline__ ptx::Fragment AsOperand(const float (&blocks)[kBlocks][4], int step) {
  ptx::Fragment operand;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float (&block)[4] = blocks[2 * step + i / 2];
    operand.part[i] = PackPair<T>(block[i % 2 * 2], block[i % 2 * 2 + 1]);
  }
  return operand;
}

template <int kBlocks>
__device__ __forceinline__ void ScaleRow(float (&blocks)[kBlocks][4], int half, float factor) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    blocks[block][2 * half] *= factor;
    blocks[block][2 * half + 1] *= factor;
  }
}

}  // namespace infiniops::cuda::attention
