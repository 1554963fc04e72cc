// TMA, from sm_90 on: one thread has a whole box of a tensor copied to shared memory.
#pragma once

#include <cuda.h>

#include "providers/cuda/ptx/barrier.cuh"

namespace infiniops::cuda::ptx {

__device__ __forceinline__ void PrefetchTensorMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// `corner` is innermost first. The box's bytes count towards `landed`.
__device__ __forceinline__ void TmaLoad(uint32_t target, const CUtensorMap& map, int4 corner,
                                        Barrier landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(landed.address)
      : "memory");
}

// The same for a box that is read once, which the L2 should give up first.
__device__ __forceinline__ void TmaLoadEvictFirst(uint32_t target, const CUtensorMap& map,
                                                  int4 corner, Barrier landed) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(landed.address),
      "l"(policy)
      : "memory");
}

// TMA and wgmma see the writes to shared memory that this thread has made or seen only after this.
__device__ __forceinline__ void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace infiniops::cuda::ptx
