// 16-bit weights, as the `Weights` of the many-row gemm's main loop.
//
// `Weights` says how a half tile's panel is found in global memory, and how it gets from shared
// memory to the tensor cores. The weights are wgmma's first operand, which may also come from
// registers, so a format that must be decoded needs no second trip through shared memory.
#pragma once

#include "providers/cuda/gemm/many_rows/shared_memory.cuh"
#include "providers/cuda/ptx/tma.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::gemm::many_rows {

// `kKMajor` says that they are [width, K].
template <class T, bool kKMajor>
struct DenseWeights {
  static constexpr int kHalfBytes = kHalfColumns * kPanelRowBytes;

  CUtensorMap map;

  static __device__ __forceinline__ int4 Corner(int column, int panel, int layer) {
    return kKMajor ? make_int4(panel * kPanelK, column, layer, 0)
                   : make_int4(column, panel * kPanelK, layer, 0);
  }

  // Starts the products of one panel.
  template <int kRows>
  static __device__ __forceinline__ void Multiply(Sums& sums, ptx::WgmmaOperand weights,
                                                  ptx::WgmmaOperand activations, bool adds) {
    constexpr int kStepK = 16, kStepBytes = kStepK * sizeof(T);
    constexpr int kWeightStepBytes = kKMajor ? kStepBytes : kStepK * kPanelRowBytes;
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < kPanelK / kStepK; ++step) {
      ptx::Wgmma<T, kRows, false, !kKMajor>(sums, weights.Skip(step * kWeightStepBytes),
                                            activations.Skip(step * kStepBytes), adds || step > 0);
    }
  }
};

}  // namespace infiniops::cuda::gemm::many_rows
