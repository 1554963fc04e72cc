// Tensor-core instructions of a warpgroup, which is four warps. They need sm_90a.
//
// A product has 64 rows, 16 for each warp, and runs in the background. Its sums, and an A operand
// in registers, are laid out as mma.cuh's.
#pragma once

#include "providers/cuda/launch.cuh"
#include "providers/cuda/ptx/mma.cuh"
#include "providers/cuda/ptx/wgmma_sums.cuh"

namespace infiniops::cuda::ptx {

// The matrix descriptor of a wgmma operand in shared memory, as its two halves.
struct WgmmaOperand {
  uint32_t low, high;

  // Panels of 128-byte rows under the 128-byte swizzle. `address` is a multiple of 1,024.
  // `panel_bytes` counts only where a product covers several panels.
  static __device__ __forceinline__ WgmmaOperand At(uint32_t address, int panel_bytes) {
    constexpr uint32_t kEightRows = 1024 / 16, kSwizzle128 = 1u << 30;
    return {Low(address, panel_bytes), kSwizzle128 | kEightRows};
  }

  // Core matrices of eight rows by 16 bytes. The gaps lead from one to the next along K, and to the
  // one with the next eight rows.
  static __device__ __forceinline__ WgmmaOperand Unswizzled(uint32_t address, int k_gap_bytes,
                                                            int row_gap_bytes) {
    return {Low(address, k_gap_bytes), static_cast<uint32_t>(row_gap_bytes / 16)};
  }

  __device__ __forceinline__ WgmmaOperand Skip(int bytes) const { return {low + bytes / 16, high}; }

  __device__ __forceinline__ uint64_t Descriptor() const { return uint64_t{high} << 32 | low; }

 private:
  // In a cluster, an address's high bits name the block.
  static __device__ __forceinline__ uint32_t Low(uint32_t address, int gap_bytes) {
    return Uniform(address % (1 << 18) / 16 + (gap_bytes / 16 << 16));
  }
};

#define INFINIOPS_WGMMA_OF(form, columns, count, adds, operands, ...)    \
  if constexpr (kColumns == columns) {                                   \
    asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " adds          \
                 ", 0;\nwgmma.mma_async.sync.aligned.m64n" #columns form \
                 " {" INFINIOPS_NAMES_##count "}, " operands ";\n}"      \
                 : INFINIOPS_SUMS_##count                                \
                 : __VA_ARGS__);                                         \
  }
#define INFINIOPS_WGMMA(...)                             \
  if constexpr (std::is_same_v<T, __half>) {             \
    INFINIOPS_WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__)   \
  } else {                                               \
    INFINIOPS_WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__) \
  }

constexpr bool IsWgmmaWidth(int columns) {
  return columns == 8 || (columns % 16 == 0 && columns <= 256);
}

// Starts sums[64 x kColumns] = a[64 x 16] * b, plus `sums` if it `adds`. The rows of `b` in shared
// memory are its columns, or its 16 rows if it is `kTransposed`.
template <class T, int kColumns, bool kTransposed>
__device__ __forceinline__ void Wgmma(float (*sums)[4], const Fragment& a, WgmmaOperand b,
                                      bool adds) {
  static_assert(IsWgmmaWidth(kColumns));
#define INFINIOPS_CASE(columns, count, a0, a1, a2, a3, b_name, adds_name, transposed)      \
  INFINIOPS_WGMMA(columns, count, adds_name,                                               \
                  "{" a0 ", " a1 ", " a2 ", " a3 "}, " b_name ", adds, 1, 1, " transposed, \
                  "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]),          \
                  "l"(b.Descriptor()), "r"(int{adds}), "n"(int{kTransposed}))
  INFINIOPS_FOR_WGMMA_WIDTHS(INFINIOPS_CASE)
#undef INFINIOPS_CASE
}

// The rows of `a` in shared memory are its rows, or its 16 columns if `kTransposedA`.
template <class T, int kColumns, bool kTransposed, bool kTransposedA = false>
__device__ __forceinline__ void Wgmma(float (*sums)[4], WgmmaOperand a, WgmmaOperand b, bool adds) {
  static_assert(IsWgmmaWidth(kColumns));
#define INFINIOPS_CASE(columns, count, a_name, b_name, adds_name, transposed_a, transposed, ...) \
  INFINIOPS_WGMMA(columns, count, adds_name,                                                     \
                  a_name ", " b_name ", adds, 1, 1, " transposed_a ", " transposed,              \
                  "l"(a.Descriptor()), "l"(b.Descriptor()), "r"(int{adds}),                      \
                  "n"(int{kTransposedA}), "n"(int{kTransposed}))
  INFINIOPS_FOR_WGMMA_WIDTHS(INFINIOPS_CASE)
#undef INFINIOPS_CASE
}

// The same for a[64 x 32] and b in e4m3. Its sums keep only about 14 bits.
template <int kColumns>
__device__ __forceinline__ void WgmmaFloat8(float (*sums)[4], WgmmaOperand a, WgmmaOperand b,
                                            bool adds) {
  static_assert(IsWgmmaWidth(kColumns));
#define INFINIOPS_CASE(columns, count, a_name, b_name, adds_name, ...)                            \
  INFINIOPS_WGMMA_OF("k32.f32.e4m3.e4m3", columns, count, adds_name,                              \
                     a_name ", " b_name ", adds, 1, 1", "l"(a.Descriptor()), "l"(b.Descriptor()), \
                     "r"(int{adds}))
  INFINIOPS_FOR_WGMMA_WIDTHS(INFINIOPS_CASE)
#undef INFINIOPS_CASE
}

#undef INFINIOPS_WGMMA
#undef INFINIOPS_WGMMA_OF

// Needed between other instructions that touch a wgmma's registers and that wgmma.
__device__ __forceinline__ void WgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Closes the products since the last commit into a group.
__device__ __forceinline__ void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the newest `kPending` groups.
template <int kPending>
__device__ __forceinline__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on these registers across a wait or a fence.
template <int kBlocks>
__device__ __forceinline__ void FenceOperand(float (&sums)[kBlocks][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int kCount>
__device__ __forceinline__ void FenceOperand(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    asm volatile("" : "+r"(fragments[i / 4].part[i % 4])::"memory");
  }
}

// A warpgroup hands registers back to its block, or waits until it can take more.
template <int kRegisters>
__device__ __forceinline__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace infiniops::cuda::ptx
