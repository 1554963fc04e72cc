// How a producer hands tiles to consumer warpgroups, in the forward and the backward kernel.
#pragma once

#include "providers/cuda/launch.cuh"
#include "providers/cuda/ptx/barrier.cuh"

namespace infiniops::cuda::attention::hopper {

// Q, K and V lie in shared memory as panels of this many channels, so that a row is as wide as the
// 128-byte swizzle.
constexpr int kPanelChannels = 64, kPanelRowBytes = 128;
constexpr int kPanelSteps = kPanelChannels / 16;  // One wgmma has a K of 16.
constexpr int kWarpgroupSize = 4 * kWarpSize;

// A producer-consumer pipeline: a ring of shared memory buffers, each with a full and an empty
// mbarrier. `use` counts the buffers that have passed through it, from 0.
template <int kStages, int kStageBytes>
struct Ring {
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarrierBytes = 2 * kStages * ptx::Barrier::kBytes;

  uint32_t buffers, barriers;

  __device__ __forceinline__ void Init(int producers, int consumers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      Full(stage).Init(producers);
      Empty(stage).Init(consumers);
    }
  }

  __device__ __forceinline__ uint32_t Buffer(unsigned use) const {
    return buffers + use % kStages * kStageBytes;
  }
  __device__ __forceinline__ ptx::Barrier Full(unsigned use) const {
    return {barriers + use % kStages * ptx::Barrier::kBytes};
  }
  __device__ __forceinline__ ptx::Barrier Empty(unsigned use) const {
    return {Full(use).address + kStages * ptx::Barrier::kBytes};
  }
  __device__ __forceinline__ void WaitUntilFull(unsigned use) const {
    Full(use).Wait(use / kStages);
  }
  __device__ __forceinline__ void WaitUntilEmpty(unsigned use) const {
    Empty(use).Wait(use / kStages - 1);
  }
};

// Stops the compiler from hoisting a tile's addresses out of the main loop, where they would take
// registers for as long as the kernel runs.
template <class Tile>
__device__ __forceinline__ Tile Unhoisted(Tile tile) {
  return {static_cast<uint32_t>(Uniform(tile.base))};
}

// One lane arrives for its warp.
__device__ __forceinline__ void ArriveAsWarp(ptx::Barrier barrier) {
  __syncwarp();
  if (ptx::ElectOne()) barrier.Arrive();
}

}  // namespace infiniops::cuda::attention::hopper
