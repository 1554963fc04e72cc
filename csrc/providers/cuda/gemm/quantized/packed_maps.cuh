// Describes quantised weights to TMA, as the boxes of the many-row gemm's panels.
#pragma once

#include "providers/cuda/gemm/hopper/tensor_maps.cuh"
#include "providers/cuda/gemm/many_rows/main_loop.cuh"
#include "providers/cuda/gemm/quantized/packed.cuh"

namespace infiniops::cuda::gemm::quantized {

constexpr int kHalfOctets = many_rows::kHalfColumns / kOctetRows;

// A box has `box_bytes` of each octet of a half tile.
inline TmaTensor TmaTensorOfPacked(const QuantizedGemm& op, const Tensor& array, int box_bytes) {
  const PackedArray packed = PackedArray::Of(array);
  return Stacked({array.data,
                  {packed.octet_bytes / 4, op.octets(), 1, 1},
                  {0, packed.octet_stride},
                  {box_bytes / 4, kHalfOctets, 1, 1},
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  /*is_plain_words=*/true},
                 array, 3);
}

// The part of a `Weights` that loads values and their records. A half of a stage has the first of
// each octet, and then the second.
struct PackedPanels {
  CUtensorMap values, scales;
  ScaleFormat format;
  int slabs, half_bytes, loaded_half_bytes;
  int chunks, value_bytes, scale_bytes;  // Of one octet.

  Status DescribePanels(const QuantizedGemm& op, int panel_slabs, int slab_values,
                        const Context& context) {
    format = ScaleFormat::Of(op);
    slabs = panel_slabs, chunks = slabs * slab_values / kChunkK;
    value_bytes = chunks * kCellBytes << op.is_fp8(), scale_bytes = format.BytesFor(chunks);
    loaded_half_bytes = kHalfOctets * (value_bytes + scale_bytes);
    half_bytes = RoundUp(loaded_half_bytes, 512);
    INFINIOPS_TRY(TmaTensorOfPacked(op, op.values, value_bytes).Encode(values, context));
    return TmaTensorOfPacked(op, op.scales, scale_bytes).Encode(scales, context);
  }

  template <class Visit>
  __device__ __forceinline__ void ForEachBox(int column, int panel, int layer, Visit visit) const {
    const int octet = static_cast<unsigned>(column) / kOctetRows;
    visit(values, make_int4(panel * (value_bytes >> 2), octet, layer, 0), 0);
    visit(scales, make_int4(format.OffsetOf(panel * chunks) >> 2, octet, layer, 0),
          kHalfOctets * value_bytes);
  }

  // The offsets, in a stage, of this warp's tile and of its first record.
  __device__ __forceinline__ int OwnValues() const {
    return many_rows::OwnHalf() * half_bytes + OwnOctet() * value_bytes;
  }
  __device__ __forceinline__ int OwnRecords() const {
    return many_rows::OwnHalf() * half_bytes + kHalfOctets * value_bytes + OwnOctet() * scale_bytes;
  }

  static __device__ __forceinline__ int OwnOctet() { return WarpIndex() % 4 * 2; }
};

}  // namespace infiniops::cuda::gemm::quantized
