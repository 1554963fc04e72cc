// Quantised weights that the consumers decode in registers, as the `Weights` of the many-row gemm.
// many_rows/dense_weights.cuh explains the members.
#pragma once

#include "providers/cuda/gemm/many_rows/estimate.cuh"
#include "providers/cuda/gemm/quantized/decoding_loop.cuh"

namespace infiniops::cuda::gemm::quantized {

// `kFine` says that groups are shorter than 128.
template <class Decode, bool kFine>
struct DecodedWeights : PackedPanels {
  static constexpr bool kFp8 = Decode::kFp8;
  static constexpr int kSlabValues = many_rows::kSlabK;
  static constexpr many_rows::WeightCosts kCosts = {kFp8 ? 0.5 : 0.26, 92};
  // Each height is a loop of its own, and takes long to compile.
  static constexpr bool HasTileRows(int rows) {
    if (kFine) return rows % 64 == 0 && rows < many_rows::kMaxTileRows;
    return rows == 48 || (rows >= 64 && rows % 32 == 0);
  }
  // The producer could not issue loads as fast as short panels of few rows are multiplied.
  static constexpr int SlabsOf(int tile_rows) {
    return tile_rows <= 64 && !kFp8 && !kFine ? 4 : tile_rows <= 128 ? 2 : 1;
  }

  // Shorter tiles need the registers for their longer panels.
  static constexpr int CapacityOf(int tile_rows) {
    return tile_rows <= 64 ? 64 : tile_rows <= 128 ? 128 : many_rows::kMaxTileRows;
  }

  Status Describe(const QuantizedGemm& op, const many_rows::Schedule& schedule,
                  const Context& context) {
    return DescribePanels(op, schedule.slabs, kSlabValues, context);
  }

  template <int kRows, int kEights>
  __device__ __forceinline__ void Accumulate(const many_rows::Work& work,
                                             many_rows::Sums<kEights>& sums,
                                             many_rows::Stage& stage) const {
    DecodeAndMultiply<Decode, kFine, kRows, SlabsOf(kRows)>(
        *this, 2 * half_bytes, work.segment.end_panel - work.segment.first_panel, sums, stage,
        many_rows::Release);
  }
};

}  // namespace infiniops::cuda::gemm::quantized
