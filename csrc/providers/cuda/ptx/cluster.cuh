// Thread block clusters, whose blocks can read each other's shared memory, from sm_90 on.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace infiniops::cuda::ptx {

// A thread's writes before it arrives are visible to every thread that has waited.
__device__ __forceinline__ void ArriveInCluster() {
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}

// The same, but it orders no memory, and so need not wait for this thread's stores.
__device__ __forceinline__ void ArriveInClusterRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Before ArriveInClusterRelaxed, it shows the cluster the mbarriers that this thread initialised.
__device__ __forceinline__ void FenceBarrierInit() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void WaitForCluster() {
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

// Loads from distributed shared memory: `address`, in the cluster's block `rank`.
__device__ __forceinline__ float4 LoadFromBlock(uint32_t address, int rank) {
  float4 v;
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote];\n}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(address), "r"(rank)
      : "memory");
  return v;
}

}  // namespace infiniops::cuda::ptx
