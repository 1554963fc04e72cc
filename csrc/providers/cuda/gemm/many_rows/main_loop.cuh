// The consumers' loop over the panels of a segment.
#pragma once

#include "providers/cuda/gemm/many_rows/shared_memory.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::gemm::many_rows {

// What the consumers are to add up.
struct Work {
  const Schedule& schedule;
  const Segment& segment;
  int layer;
};

// Which half of the tile's columns this warp works on.
__device__ __forceinline__ int OwnHalf() { return WarpIndex() / 4; }

// A stage is free once the consumers of both blocks are done with it.
__device__ __forceinline__ void Release(ptx::Barrier empty) {
  const int lane = threadIdx.x % kWarpSize;
  if (lane < kPairBlocks) empty.ArriveInBlock(lane);
}

// For operands that the tensor cores read from the ring. `multiply` starts a panel's products. It
// gets the stage's offset, and whether there are earlier sums to add to.
template <int kRows, int kEights, class Multiply>
__device__ __forceinline__ void MultiplyPanels(const Segment& segment, Sums<kEights>& sums,
                                               Stage& stage, Multiply multiply) {
  // A panel's products overlap the next one's, unless the ring is too short to spare its stage.
  constexpr bool kOverlaps = kRows <= kMostRowsOfLongRing;
  const int panels = segment.end_panel - segment.first_panel;
  ptx::Barrier last_empty = {};
  ptx::FenceOperand(sums);
  int panel = 0;
#pragma unroll 1
  do {
    const int offset = stage.Offset();
    stage.Full().Wait(stage.phase);
    ptx::WgmmaFence();
    multiply(offset, panel > 0);
    ptx::WgmmaCommit();
    ptx::WgmmaWait<kOverlaps>();
    if (kOverlaps && panel > 0) Release(last_empty);
    last_empty = stage.Empty();
    if (!kOverlaps) Release(last_empty);
    stage.Advance();
  } while (++panel < panels);
  ptx::WgmmaWait<0>();
  ptx::FenceOperand(sums);
  if (kOverlaps) Release(last_empty);
}

}  // namespace infiniops::cuda::gemm::many_rows
