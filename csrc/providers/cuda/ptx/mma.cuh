// Warp-wide tensor-core instructions.
//
// In the fragments below, a lane is at row = lane / 4 and column = 2 * (lane % 4), and each 32-bit
// register holds two neighbouring 16-bit values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace infiniops::cuda::ptx {

// Four 8x8 matrices. As an A operand: top left, bottom left, top right, bottom right.
struct Fragment {
  uint32_t part[4];
};

// Lanes 8i to 8i + 7 give the shared addresses of the rows of matrix i.
__device__ __forceinline__ Fragment LoadMatrices(uint32_t row_address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.part[0]), "=r"(f.part[1]), "=r"(f.part[2]), "=r"(f.part[3])
               : "r"(row_address)
               : "memory");
  return f;
}

__device__ __forceinline__ Fragment LoadMatricesTransposed(uint32_t row_address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.part[0]), "=r"(f.part[1]), "=r"(f.part[2]), "=r"(f.part[3])
               : "r"(row_address)
               : "memory");
  return f;
}

// Two matrices, by the addresses of lanes 0 to 15.
__device__ __forceinline__ uint2 LoadTwoMatrices(uint32_t row_address) {
  uint2 pair;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(pair.x), "=r"(pair.y)
               : "r"(row_address)
               : "memory");
  return pair;
}

__device__ __forceinline__ uint2 LoadTwoMatricesTransposed(uint32_t row_address) {
  uint2 pair;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(pair.x), "=r"(pair.y)
               : "r"(row_address)
               : "memory");
  return pair;
}

// The reverse of LoadMatrices, from sm_90 on.
__device__ __forceinline__ void StoreMatrices(uint32_t row_address, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(f.part[0]), "r"(f.part[1]), "r"(f.part[2]), "r"(f.part[3])
      : "memory");
}

__device__ __forceinline__ void StoreMatricesTransposed(uint32_t row_address, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(f.part[0]), "r"(f.part[1]), "r"(f.part[2]), "r"(f.part[3])
      : "memory");
}

// sum[16x8] += a[16x16] * b[8x16]^T. `b0` and `b1` are the left and right half of b.
// sum[0] and sum[1] are in the lane's row, sum[2] and sum[3] eight rows below.
template <class T>
__device__ __forceinline__ void Mma(float (&sum)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#define INFINIOPS_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    INFINIOPS_MMA("f16");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    INFINIOPS_MMA("bf16");
  }
#undef INFINIOPS_MMA
}

}  // namespace infiniops::cuda::ptx
