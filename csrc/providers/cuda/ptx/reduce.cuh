// Additions to global memory that the L2 carries out, and counters that put them in order.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace infiniops::cuda::ptx {

// Unlike atomicAdd, it never fetches the old value.
__device__ __forceinline__ void Add(float* target, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

// From sm_90 on.
__device__ __forceinline__ void Add(float* target, float4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(v.x), "f"(v.y),
               "f"(v.z), "f"(v.w)
               : "memory");
}

// From sm_90 on: TMA starts to add floats from shared memory. `bytes` is a multiple of 16.
__device__ __forceinline__ void BulkAdd(float* target, uint32_t source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(source), "r"(bytes)
      : "memory");
}

__device__ __forceinline__ void CommitBulk() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's committed additions have read their sources.
__device__ __forceinline__ void WaitForBulkReads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until they are complete.
__device__ __forceinline__ void WaitForBulk() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Whoever sees the new count by WaitForCount also sees all writes that this thread has made or
// seen.
__device__ __forceinline__ void CountRelease(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ void WaitForCount(const int* counter, int count) {
  asm volatile(
      "{\n.reg .pred early;\n.reg .s32 seen;\n"
      "again: ld.acquire.gpu.global.s32 seen, [%0];\n"
      "setp.ne.s32 early, seen, %1;\n@early bra again;\n}" ::"l"(counter),
      "r"(count)
      : "memory");
}

}  // namespace infiniops::cuda::ptx
