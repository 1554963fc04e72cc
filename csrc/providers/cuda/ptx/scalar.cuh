// Per-thread instructions that CUDA C++ has no name for.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace infiniops::cuda::ptx {

// 2^x in one instruction, within 2 units in the last place. exp2f adds a fix-up for denormals.
__device__ __forceinline__ float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A store to global memory with no branch, so that the loads before several of them overlap.
__device__ __forceinline__ void StoreIf(bool wanted, void* target, uint4 v) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p st.global.v4.u32 [%0], {%1, %2, %3, %4};\n}" ::
          "l"(target),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int{wanted}));
}

__device__ __forceinline__ void StoreIf(bool wanted, float* target, float value) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.f32 [%0], %1;\n}" ::"l"(target),
      "f"(value), "r"(int{wanted}));
}

// Loads data that is used once, leaving the L1 to what is used again; or zeros, if not `wanted`.
__device__ __forceinline__ uint4 LoadStreaming(const uint4* source, bool wanted) {
  uint4 v = make_uint4(0, 0, 0, 0);
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(source), "r"(int{wanted})
      : "memory");
  return v;
}

// Whoever sees this value by LoadAcquire also sees all writes that this thread has made or seen.
__device__ __forceinline__ void StoreRelease(uint64_t* target, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(target), "l"(value) : "memory");
}

__device__ __forceinline__ uint64_t LoadAcquire(const uint64_t* source) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
  return value;
}

}  // namespace infiniops::cuda::ptx
