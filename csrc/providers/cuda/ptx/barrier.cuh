// Barriers between some of a block's warps. All but the named ones need sm_90.
#pragma once

#include <cstdint>

namespace infiniops::cuda::ptx {

// An mbarrier. A phase ends when all have arrived, and all expected bytes have landed.
struct Barrier {
  static constexpr int kBytes = 8;

  uint32_t address;  // In shared memory.

  __device__ __forceinline__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Arrives at this barrier's counterpart in the cluster's block `rank`.
  __device__ __forceinline__ void ArriveInBlock(int rank) const {
    asm volatile(
        "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  __device__ __forceinline__ void ArriveExpecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // The phase then also lasts until this thread's `cp.async` copies so far have landed.
  __device__ __forceinline__ void ExpectCopies() const {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits for the end of `phase`, of which only the parity counts. Phase -1 has ended at the start.
  __device__ __forceinline__ void Wait(int phase) const {
    asm volatile(
        "{\n"
        ".reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n"
        "}" ::"r"(address),
        "r"(phase & 1)
        : "memory");
  }
};

// Barrier 0 is __syncthreads'. `threads` counts those that wait and those that only arrive.
__device__ __forceinline__ void WaitAtNamedBarrier(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void ArriveAtNamedBarrier(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// True in one lane of a whole warp. Unlike a test of the lane's number, it tells the compiler so.
__device__ __forceinline__ bool ElectOne() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

}  // namespace infiniops::cuda::ptx
