// Loads that bypass the L1, for what an earlier kernel has finished, but is read before the wait.
// Unlike `__ldcg`, they keep their place among the waits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace infiniops::cuda::ptx {

__device__ __forceinline__ int32_t LoadFromL2(const int32_t* source) {
  int32_t value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ float LoadFromL2(const float* source) {
  return __int_as_float(LoadFromL2(reinterpret_cast<const int32_t*>(source)));
}

__device__ __forceinline__ uint4 LoadFromL2(const uint4* source) {
  uint4 v;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source)
               : "memory");
  return v;
}

}  // namespace infiniops::cuda::ptx
