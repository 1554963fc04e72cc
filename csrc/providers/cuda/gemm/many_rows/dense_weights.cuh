// 16-bit weights, as the `Weights` of the many-row gemm.
//
// `Weights` says how a half tile's panel is found in global memory, and how it gets from shared
// memory to the tensor cores. The weights are wgmma's first operand, which may also come from
// registers, so a format that must be decoded needs no second trip through shared memory.
#pragma once

#include "providers/cuda/gemm/hopper/tensor_maps.cuh"
#include "providers/cuda/gemm/many_rows/estimate.cuh"
#include "providers/cuda/gemm/many_rows/main_loop.cuh"

namespace infiniops::cuda::gemm::many_rows {

// `kKMajor` says that they are [width, K].
template <class T, bool kKMajor>
struct DenseWeights {
  // For the planner.
  static constexpr int kSlabValues = kSlabK;
  static constexpr WeightCosts kCosts = {1, 0};
  static constexpr bool HasTileRows(int rows) { return rows >= 32; }
  static constexpr int SlabsOf(int /*tile_rows*/) { return 1; }

  // How many rows the sums have room for. Each answer is another copy of the consumers' code.
  static constexpr int CapacityOf(int /*tile_rows*/) { return kMaxTileRows; }

  // The size of a panel. These may also be ordinary members.
  static constexpr int slabs = 1;
  static constexpr int half_bytes = kHalfColumns * kSlabRowBytes;  // A multiple of 512.
  static constexpr int loaded_half_bytes = half_bytes;

  CUtensorMap map;

  Status Describe(const Gemm& op, const Schedule&, const Context& context) {
    return TmaTensorOfWeights(op).Encode(map, context);
  }

  // Shows `visit` each box of a half tile's panel, and its offset in that half of a stage.
  template <class Visit>
  __device__ __forceinline__ void ForEachBox(int column, int panel, int layer, Visit visit) const {
    const int k = panel * kSlabK;
    visit(map, kKMajor ? make_int4(k, column, layer, 0) : make_int4(column, k, layer, 0), 0);
  }

  // Sets `sums` to the products of a segment, and releases its stages.
  template <int kRows, int kEights>
  __device__ __forceinline__ void Accumulate(const Work& work, Sums<kEights>& sums,
                                             Stage& stage) const {
    constexpr int kStepK = 16, kStepBytes = kStepK * sizeof(T);
    constexpr int kWeightStepBytes = kKMajor ? kStepBytes : kStepK * kSlabRowBytes;
    const auto ring = ptx::WgmmaOperand::At(SharedLayout::Address(0), 0);
    const int half = OwnHalf();
    MultiplyPanels<kRows>(work.segment, sums, stage, [&](int offset, bool adds) {
      const auto weights = ring.Skip(offset).Skip(half * half_bytes);
      const auto activations = ring.Skip(offset).Skip(2 * half_bytes);
#pragma unroll
      for (int step = 0; step < kSlabK / kStepK; ++step) {
        ptx::Wgmma<T, kRows, false, !kKMajor>(sums, weights.Skip(step * kWeightStepBytes),
                                              activations.Skip(step * kStepBytes),
                                              adds || step > 0);
      }
    });
  }
};

}  // namespace infiniops::cuda::gemm::many_rows
