// Block-wide reductions. All threads must call them, and all get the result.
#pragma once

#include "common/sampling.h"
#include "providers/cuda/launch.cuh"

namespace infiniops::cuda::sampling {

// Fixed, so that the order of a row's sums never depends on the batch.
constexpr int kThreads = 1024, kWarps = kThreads / kWarpSize;
static_assert(kWarps == kWarpSize, "A lane stands for each warp.");

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ SortKey WarpHighest(SortKey sort_key) {
  const uint32_t high = sort_key >> 32, low = sort_key;
  const uint32_t top = __reduce_max_sync(kFullWarp, high);
  return SortKey{top} << 32 | __reduce_max_sync(kFullWarp, high == top ? low : 0);
}

// Gives lane i of every warp the value of warp i's last lane.
template <class Value>
__device__ __forceinline__ Value Exchange(Value value) {
  __shared__ Value values[kWarps];
  __syncthreads();
  if (Lane() == kWarpSize - 1) values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return values[Lane()];
}

__device__ __forceinline__ SortKey BlockHighest(SortKey sort_key) {
  return WarpHighest(Exchange(WarpHighest(sort_key)));
}

__device__ __forceinline__ float BlockSum(float value) { return WarpSum(Exchange(WarpSum(value))); }

// The sum over this thread and those below it.
__device__ __forceinline__ int BlockPrefixSum(int value) {
  const int in_warp = WarpPrefixSum(value), totals = Exchange(in_warp);
  return in_warp + __reduce_add_sync(kFullWarp, Lane() < threadIdx.x / kWarpSize ? totals : 0);
}

// Radix select: returns a cutoff that keeps exactly `k` sort keys. At least `k` must lie from `low`
// to `high`, and none above. `visit(cutoff, offer)` offers each key at or above `cutoff` once, and
// may offer others too. Each pass builds a histogram with one bin for each thread, and narrows the
// range to the bin that holds the k-th key.
template <class Visit>
__device__ __forceinline__ SortKey SelectCutoff(int k, SortKey low, SortKey high, Visit visit) {
  constexpr int kBinBits = 10;
  static_assert(1 << kBinBits == kThreads);
  __shared__ int counts[kThreads];
  // The bin that holds the k-th key.
  struct Bin {
    int index, count, wanted;
  };
  __shared__ Bin found;
  const int bin = kThreads - 1 - threadIdx.x;
  while (low < high) {
    const SortKey range = high - low;
    const int shift = max(64 - kBinBits - __clzll(range), 0);
    counts[bin] = 0;
    __syncthreads();
    visit(low, [&](SortKey sort_key) {
      if (sort_key - low <= range) atomicAdd(&counts[(sort_key - low) >> shift], 1);
    });
    __syncthreads();
    const int count = counts[bin], above = BlockPrefixSum(count) - count;
    if (above < k && k <= above + count) found = {bin, count, k - above};
    __syncthreads();
    low += static_cast<SortKey>(found.index) << shift;
    if (found.count == found.wanted) break;
    high = min(high, low + (SortKey{1} << shift) - 1);
    k = found.wanted;
  }
  return low;
}

}  // namespace infiniops::cuda::sampling
