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

// Brings a box into the L2.
__device__ __forceinline__ void TmaPrefetch(const CUtensorMap& map, int4 corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w)
               : "memory");
}

// How long the L2 should keep a box. It gives up first what is read once.
struct CachePolicy {
  uint64_t bits;

  static __device__ __forceinline__ CachePolicy Of(bool is_read_once) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return {is_read_once ? first : normal};
  }
};

__device__ __forceinline__ void TmaLoad(uint32_t target, const CUtensorMap& map, int4 corner,
                                        Barrier landed, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(landed.address),
      "l"(policy.bits)
      : "memory");
}

// The same into several blocks of the cluster, at the same `target` and `landed` in each. `blocks`
// has a bit for each rank.
__device__ __forceinline__ void TmaMulticast(uint32_t target, const CUtensorMap& map, int4 corner,
                                             Barrier landed, CachePolicy policy, uint16_t blocks) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          target),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(landed.address),
      "h"(blocks), "l"(policy.bits)
      : "memory");
#endif
}

// TMA and wgmma see the writes to shared memory that this thread has made or seen only after this.
__device__ __forceinline__ void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace infiniops::cuda::ptx
