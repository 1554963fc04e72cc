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

// As __byte_perm, but a selector with its high bit set gives eight copies of that byte's sign.
__device__ __forceinline__ uint32_t Permute(uint32_t word, uint32_t selectors) {
  uint32_t permuted;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(permuted) : "r"(word), "r"(selectors));
  return permuted;
}

// (word & mask) | bits in one instruction, where the compiler takes two for two constants.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// The float16 in the high half of `bits`, or else all of them as a float32, in one instruction.
__device__ __forceinline__ float WidenHighHalfIf(bool is_half, uint32_t bits) {
  float value = __uint_as_float(bits);
  asm("{\n.reg .pred p;\n.reg .b16 low, high;\nsetp.ne.b32 p, %1, 0;\nmov.b32 {low, high}, %0;\n"
      "@p cvt.f32.f16 %0, high;\n}"
      : "+f"(value)
      : "r"(int{is_half}));
  return value;
}

__device__ __forceinline__ uint32_t LoadShared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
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
