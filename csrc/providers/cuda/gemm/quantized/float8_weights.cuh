// fp8 weights on fp8 activations, as the `Weights` of the many-row gemm. The tensor cores read both
// from the ring. many_rows/dense_weights.cuh explains the members.
#pragma once

#include "providers/cuda/gemm/many_rows/estimate.cuh"
#include "providers/cuda/gemm/quantized/packed_maps.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::gemm::quantized {

// What the two kinds of scales have in common.
struct Float8Products {
  static constexpr int kSlabValues = many_rows::kSlabRowBytes, kMinTileRows = 32;
  static constexpr int kOctetBytes = kSlabValues * kOctetRows;
  static constexpr many_rows::WeightCosts kCosts = {1, 0};
  static constexpr int SlabsOf(int /*tile_rows*/) { return 1; }

  const float* row_scales;  // Of the activations.

  // The operands in the ring's first stage.
  struct Operands {
    ptx::WgmmaOperand weights, activations;

    __device__ __forceinline__ Operands(int half_bytes)
        : weights(ptx::WgmmaOperand::Unswizzled(
              many_rows::SharedLayout::Address(many_rows::OwnHalf() * half_bytes), kCellBytes,
              kOctetBytes)),
          activations(ptx::WgmmaOperand::At(many_rows::SharedLayout::Address(2 * half_bytes), 0)) {}

    template <int kRows>
    __device__ __forceinline__ void Multiply(float (*sums)[4], int offset, bool adds) const {
#pragma unroll
      for (int step = 0; step < kSlabValues / kChunkK; ++step) {
        ptx::WgmmaFloat8<kRows>(sums, weights.Skip(offset).Skip(step * kPieceBytes),
                                activations.Skip(offset).Skip(step * kChunkK), adds || step > 0);
      }
    }
  };

  // Before the products, so that ScaleSums does not wait for memory.
  __device__ __forceinline__ void PrefetchRowScales(const many_rows::Work& work) const {
    if (threadIdx.x >= work.schedule.tile_rows) return;
    ptx::PrefetchToL1(row_scales + work.segment.first_row + threadIdx.x);
  }

  // `columns` has the factors of this lane's two columns.
  template <int kRows, int kEights>
  __device__ __forceinline__ void ScaleSums(const many_rows::Work& work,
                                            many_rows::Sums<kEights>& sums, float2 columns) const {
    const auto* const own =
        reinterpret_cast<const float2*>(row_scales + work.segment.first_row) + threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) {
      const float2 rows = own[4 * j];
      sums[j][0] *= rows.x * columns.x, sums[j][1] *= rows.y * columns.x;
      sums[j][2] *= rows.x * columns.y, sums[j][3] *= rows.y * columns.y;
    }
  }
};

// With one scale for each row of the weights.
struct Float8Weights : Float8Products {
  static constexpr bool HasTileRows(int rows) { return rows >= kMinTileRows; }
  static constexpr int CapacityOf(int /*tile_rows*/) { return many_rows::kMaxTileRows; }
  static constexpr int slabs = 1, half_bytes = kHalfOctets * kOctetBytes;
  static constexpr int loaded_half_bytes = half_bytes;

  CUtensorMap values;
  PackedArray scales;
  ScaleFormat format;
  int octets;

  Status Describe(const QuantizedGemm& op, const many_rows::Schedule&, const Context& context) {
    scales = PackedArray::Of(op.scales), format = ScaleFormat::Of(op), octets = op.octets();
    return TmaTensorOfPacked(op, op.values, kOctetBytes).Encode(values, context);
  }

  template <class Visit>
  __device__ __forceinline__ void ForEachBox(int column, int panel, int layer, Visit visit) const {
    const int octet = static_cast<unsigned>(column) / kOctetRows;
    visit(values, make_int4(panel * (kOctetBytes / 4), octet, layer, 0), 0);
  }

  template <int kRows, int kEights>
  __device__ __forceinline__ void Accumulate(const many_rows::Work& work,
                                             many_rows::Sums<kEights>& sums,
                                             many_rows::Stage& stage) const {
    const int column = work.segment.first_column + many_rows::OwnHalf() * work.schedule.second_half;
    const auto scale = [&](int second) {
      const int octet = min(column / kOctetRows + PackedPanels::OwnOctet() + second, octets - 1);
      return ScaleReader(format).ScaleInGlobal(scales.Octet(work.layer, octet));
    };
    const float2 columns = {scale(0), scale(1)};
    PrefetchRowScales(work);
    const Operands operands(half_bytes);
    many_rows::MultiplyPanels<kRows>(work.segment, sums, stage, [&](int offset, bool adds) {
      operands.Multiply<kRows>(sums, offset, adds);
    });
    ScaleSums<kRows>(work, sums, columns);
  }
};

// With a scale for each 128 values along K. A panel's products go to a second set of sums, so a
// tile has half as many rows.
struct BlockFloat8Weights : PackedPanels, Float8Products {
  static constexpr int CapacityOf(int /*tile_rows*/) { return many_rows::kMaxTileRows / 2; }
  static constexpr bool HasTileRows(int rows) {
    return rows >= kMinTileRows && rows <= CapacityOf(rows);
  }

  Status Describe(const QuantizedGemm& op, const many_rows::Schedule&, const Context& context) {
    return DescribePanels(op, 1, kSlabValues, context);
  }

  template <int kRows, int kEights>
  __device__ __forceinline__ void Accumulate(const many_rows::Work& work,
                                             many_rows::Sums<kEights>& sums,
                                             many_rows::Stage& stage) const {
    const ScaleReader reader(format);
    const Operands operands(half_bytes);
    const int own_records = OwnRecords();
    PrefetchRowScales(work);
    float products[kRows / 8][4];
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll 1
    for (int panel = work.segment.first_panel; panel < work.segment.end_panel; ++panel) {
      stage.Full().Wait(stage.phase);
      const uint32_t record = stage.Address() + own_records;
      const float scales[2] = {reader.Scale(record), reader.Scale(record + scale_bytes)};
      ptx::FenceOperand(products);
      ptx::WgmmaFence();
      operands.Multiply<kRows>(products, stage.Offset(), false);
      ptx::WgmmaCommit();
      ptx::WgmmaWait<0>();
      ptx::FenceOperand(products);
      many_rows::Release(stage.Empty());
      stage.Advance();
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        sums[i / 4][i % 4] = fmaf(products[i / 4][i % 4], scales[i / 2 % 2], sums[i / 4][i % 4]);
      }
    }
    ScaleSums<kRows>(work, sums, make_float2(1, 1));
  }
};

}  // namespace infiniops::cuda::gemm::quantized
