// A tree mask as the kernels hold it: one word of shared memory for each query.
#pragma once

#include "providers/cuda/launch.cuh"

namespace infiniops::cuda::attention {

// Bit j of a query's word is set if the mask hides its column j.
struct HiddenKeys {
  uint64_t of_query[TreeMask::kMaxQueries];

  // `threads` threads share the work. It must follow the wait for the previous kernel.
  __device__ __forceinline__ void Load(const TreeMask& tree, int sequence, int thread,
                                       int threads) {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int query = thread; query < tree.queries; query += threads) {
      const uint8_t* const visible = tree.Row(sequence, query);
#pragma unroll 1
      for (int first = 0; first < tree.queries; first += kInFlight) {
        unsigned hidden = 0;
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const uint8_t is_visible = first + i < tree.queries ? visible[first + i] : 1;
          hidden |= unsigned{!is_visible} << i;
        }
        reinterpret_cast<uint8_t*>(&of_query[query])[first / kInFlight] = hidden;
      }
    }
  }
};

// The 32 bits of a query's word from `column` on. Columns before the first hide nothing. Bits past
// the last column are junk, but those keys are past the sequence's end.
__device__ __forceinline__ uint32_t HiddenFrom(uint64_t hidden, int column) {
  if (column <= -32 || column >= 64) return 0;
  return column >= 0 ? hidden >> column : hidden << -column;
}

}  // namespace infiniops::cuda::attention
