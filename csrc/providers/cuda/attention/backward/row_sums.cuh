// The gradients in global memory: their float32 sums, and the rounded results.
//
// A warp handles eight rows at a time, in mma's layout: lane l has row l / 4, and of each block of
// eight channels, the pair l % 4.
#pragma once

#include "providers/cuda/attention/backward/workspace.h"
#include "providers/cuda/elements.cuh"
#include "providers/cuda/ptx/reduce.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::attention::backward {

constexpr int kChunkChannels = WorkspaceLayout::kChunkChannels;

// A lane's four channels of a chunk, in the upper or the lower row of mma's results.
template <int kBlocks>
__device__ __forceinline__ float4 ChunkOf(const float (&blocks)[kBlocks][4], int chunk, int half) {
  const float *left = blocks[2 * chunk] + 2 * half, *right = blocks[2 * chunk + 1] + 2 * half;
  return {left[0], left[1], right[0], right[1]};
}

// A place in the order in which blocks add to some sums.
struct Turn {
  int* counter;  // Of the turns that have passed. Null for no turn at all.
  int number;

  __device__ __forceinline__ void Await() const {
    if (number > 0) ptx::WaitForCount(counter, number);
  }

  // Call it after a barrier with the threads that have added.
  __device__ __forceinline__ void Pass() const {
    if (counter) ptx::CountRelease(counter);
  }

  // The same for additions by TMA. Once the L2 has done those, there is nothing left to fence.
  __device__ __forceinline__ void PassAfterBulk() const {
    if (counter) ptx::WaitForBulk(), atomicAdd(counter, 1);
  }
};

// Float32 sums that many blocks add to. A lane adds `kWidth` floats with one instruction, and the
// layout makes those of a warp adjacent: [head][chunk][4 / kWidth][row][lane % 4].
struct RowSums {
#if __CUDA_ARCH__ >= 900
  static constexpr int kWidth = 4;
#else
  static constexpr int kWidth = 1;
#endif
  using Floats = Packet<float, kWidth>;

  float* data;
  int* turns;  // [head][row][half], of which a tile uses its first row's. Null if order is free.
  int rows, chunks;

  // The two halves of a tile may take their turns apart.
  __device__ __forceinline__ Turn TurnAt(int head, int row, int number, int half = 0) const {
    return {turns + (int64_t{head} * rows + row) * WorkspaceLayout::kTurnsPerRow + half, number};
  }

  __device__ __forceinline__ float* RowAt(int head, int chunk, int row) const {
    return data + (int64_t{head} * chunks + chunk) * rows * kChunkChannels +
           int64_t{row} * 4 * kWidth;
  }

  __device__ __forceinline__ float4 Load(int head, int chunk, int row) const {
    Floats parts[kParts];
#pragma unroll
    for (int i = 0; i < kParts; ++i) parts[i] = Floats::Load(LaneAt(head, chunk, row) + i * Gap());
    return BitCast<float4>(parts);
  }

  // The four lanes of a row call it.
  __device__ __forceinline__ void Clear(int head, int row) const {
    for (int i = 0; i < chunks * kParts; ++i) Floats{}.Store(LaneAt(head, 0, row) + i * Gap());
    if (turns) *TurnAt(head, row, 0, threadIdx.x % WorkspaceLayout::kTurnsPerRow).counter = 0;
  }

  // Adds the first `count` of a warp's 16 rows.
  template <int kBlocks>
  __device__ __forceinline__ void Add(const float (&blocks)[kBlocks][4], int head, int first_chunk,
                                      int first_row, int count) const {
    const int row = threadIdx.x % kWarpSize / 4;
    const auto add_row = [&](int half, bool has_all_chunks) {
      float* at = LaneAt(head, first_chunk, first_row + row);
      const auto add = [&](auto values) {
        ptx::Add(at + half * kWarpSize * kWidth, values), at += Gap();
      };
#pragma unroll
      for (int chunk = 0; chunk < kBlocks / 2; ++chunk) {
        if (!has_all_chunks && first_chunk + chunk >= chunks) break;
        const float4 values = ChunkOf(blocks, chunk, half);
        if constexpr (kWidth == 4) {
          add(values);
        } else {
          add(values.x), add(values.y), add(values.z), add(values.w);
        }
      }
    };
    if (count >= 16 && first_chunk + kBlocks / 2 <= chunks) {  // The usual case has no branch.
      add_row(0, true), add_row(1, true);
    } else {
      if (row < count) add_row(0, false);
      if (row + 8 < count) add_row(1, false);
    }
  }

 private:
  static constexpr int kParts = 4 / kWidth;

  __device__ __forceinline__ float* LaneAt(int head, int chunk, int row) const {
    return RowAt(head, chunk, row) + threadIdx.x % 4 * kWidth;
  }

  // From one of a lane's additions to the next.
  __device__ __forceinline__ int64_t Gap() const { return int64_t{rows} * 4 * kWidth; }
};

// Rounds two chunks of eight rows, and stores those channels that are below `channels`. The lanes
// of a row trade pairs, so that each stores 16 bytes. `row` is the address of the lane's.
template <class T>
__device__ __forceinline__ void StoreChunks(float4 first, float4 second, float scale, T* row,
                                            int channels) {
  const auto pack = [&](float low, float high) { return PackPair<T>(low * scale, high * scale); };
  uint32_t pairs[] = {pack(first.x, first.y), pack(first.z, first.w), pack(second.x, second.y),
                      pack(second.z, second.w)};
#pragma unroll
  for (int gap = 1; gap < 4; gap *= 2) {
    const bool is_upper = threadIdx.x & gap;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & gap) continue;
      const uint32_t got = __shfl_xor_sync(kFullWarp, is_upper ? pairs[i] : pairs[i + gap], gap);
      pairs[i] = is_upper ? got : pairs[i];
      pairs[i + gap] = is_upper ? pairs[i + gap] : got;
    }
  }
  const int channel = threadIdx.x % 4 * 8;
  ptx::StoreIf(channel < channels, row + channel, {pairs[0], pairs[1], pairs[2], pairs[3]});
}

// One of dq, dk and dv.
template <class T>
struct Gradient {
  SlotArray<T> result;
  RowSums sums;
  float scale;  // Of the sums.
  int head_size;

  // Rounds the first `count` of a warp's 16 rows into the result.
  template <int kBlocks>
  __device__ __forceinline__ void Store(const float (&blocks)[kBlocks][4], int head,
                                        int first_chunk, int first_row, int count) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x % kWarpSize / 4 + 8 * half;
      T* const target = result.At(0, first_row + row, head);
#pragma unroll
      for (int chunk = 0; chunk < kBlocks / 2; chunk += 2) {
        const int channel = (first_chunk + chunk) * kChunkChannels;
        StoreChunks(ChunkOf(blocks, chunk, half), ChunkOf(blocks, chunk + 1, half), scale,
                    target + channel, row < count ? head_size - channel : 0);
      }
    }
  }
};

}  // namespace infiniops::cuda::attention::backward
