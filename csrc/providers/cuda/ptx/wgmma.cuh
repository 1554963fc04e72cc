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

  // Core matrices of eight rows by 16 bytes, with `gap_bytes` from each to the next.
  static __device__ __forceinline__ WgmmaOperand Unswizzled(uint32_t address, int gap_bytes) {
    return {Low(address, gap_bytes), static_cast<uint32_t>(gap_bytes / 16)};
  }

  __device__ __forceinline__ WgmmaOperand Skip(int bytes) const { return {low + bytes / 16, high}; }

  __device__ __forceinline__ uint64_t Descriptor() const { return uint64_t{high} << 32 | low; }

 private:
  // In a cluster, an address's high bits name the block.
  static __device__ __forceinline__ uint32_t Low(uint32_t address, int gap_bytes) {
    return Uniform(address % (1 << 18) / 16 + (gap_bytes / 16 << 16));
  }
};

#define INFINIOPS_WGMMA_OF(type, columns, adds, operands, ...)                                   \
  asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " adds                                    \
               ", 0;\n"                                                                          \
               "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type " " operands \
               ";\n}"                                                                            \
               : __VA_ARGS__)
#define INFINIOPS_WGMMA(...)                 \
  if constexpr (std::is_same_v<T, __half>) { \
    INFINIOPS_WGMMA_OF("f16", __VA_ARGS__);  \
  } else {                                   \
    INFINIOPS_WGMMA_OF("bf16", __VA_ARGS__); \
  }

// Starts sums[64 x kColumns] = a[64 x 16] * b, plus `sums` if it `adds`. The rows of `b` in shared
// memory are its columns, or its 16 rows if it is `kTransposed`.
template <class T, int kColumns, bool kTransposed>
__device__ __forceinline__ void Wgmma(float (*sums)[4], const Fragment& a, WgmmaOperand b,
                                      bool adds) {
#define INFINIOPS_INPUTS                                                               \
  "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "l"(b.Descriptor()), \
      "r"(int{adds}), "n"(int{kTransposed})
  if constexpr (kColumns == 64) {
    INFINIOPS_WGMMA("64", "%37",
                    "{" INFINIOPS_NAMES_32 "}, {%32, %33, %34, %35}, %36, adds, 1, 1, %38",
                    INFINIOPS_SUMS_32 : INFINIOPS_INPUTS)
  } else {
    static_assert(kColumns == 128);
    INFINIOPS_WGMMA("128", "%69",
                    "{" INFINIOPS_NAMES_64 "}, {%64, %65, %66, %67}, %68, adds, 1, 1, %70",
                    INFINIOPS_SUMS_64 : INFINIOPS_INPUTS)
  }
#undef INFINIOPS_INPUTS
}

// The rows of `a` in shared memory are its rows, or its 16 columns if `kTransposedA`.
template <class T, int kColumns, bool kTransposed, bool kTransposedA = false>
__device__ __forceinline__ void Wgmma(float (*sums)[4], WgmmaOperand a, WgmmaOperand b, bool adds) {
  static_assert(kColumns == 8 || (kColumns % 16 == 0 && kColumns <= 256));
#define INFINIOPS_CASE(columns, count, descriptors, adds_name, transposes)                     \
  if constexpr (kColumns == columns) {                                                         \
    INFINIOPS_WGMMA(#columns, adds_name,                                                       \
                    "{" INFINIOPS_NAMES_##count "}, " descriptors ", adds, 1, 1, " transposes, \
                    INFINIOPS_SUMS_##count : "l"(a.Descriptor()), "l"(b.Descriptor()),         \
                    "r"(int{adds}), "n"(int{kTransposedA}), "n"(int{kTransposed}))             \
  }
  INFINIOPS_CASE(8, 4, "%4, %5", "%6", "%7, %8");
  INFINIOPS_CASE(16, 8, "%8, %9", "%10", "%11, %12");
  INFINIOPS_CASE(32, 16, "%16, %17", "%18", "%19, %20");
  INFINIOPS_CASE(48, 24, "%24, %25", "%26", "%27, %28");
  INFINIOPS_CASE(64, 32, "%32, %33", "%34", "%35, %36");
  INFINIOPS_CASE(80, 40, "%40, %41", "%42", "%43, %44");
  INFINIOPS_CASE(96, 48, "%48, %49", "%50", "%51, %52");
  INFINIOPS_CASE(112, 56, "%56, %57", "%58", "%59, %60");
  INFINIOPS_CASE(128, 64, "%64, %65", "%66", "%67, %68");
  INFINIOPS_CASE(144, 72, "%72, %73", "%74", "%75, %76");
  INFINIOPS_CASE(160, 80, "%80, %81", "%82", "%83, %84");
  INFINIOPS_CASE(176, 88, "%88, %89", "%90", "%91, %92");
  INFINIOPS_CASE(192, 96, "%96, %97", "%98", "%99, %100");
  INFINIOPS_CASE(208, 104, "%104, %105", "%106", "%107, %108");
  INFINIOPS_CASE(224, 112, "%112, %113", "%114", "%115, %116");
  INFINIOPS_CASE(240, 120, "%120, %121", "%122", "%123, %124");
  INFINIOPS_CASE(256, 128, "%128, %129", "%130", "%131, %132");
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
