// The consumers' loop of both of Hopper's kernels, for weights that are decoded in registers.
#pragma once

#include "providers/cuda/gemm/quantized/decoder.cuh"
#include "providers/cuda/gemm/quantized/packed_maps.cuh"

namespace infiniops::cuda::gemm::quantized {

// Sets `sums` to the products of some panels. `kFine` says that groups are shorter than 128.
//
// A batch of chunks is decoded while the products of the one before it run, so they take turns with
// two sets of registers.
template <class Decode, bool kFine, int kRows, int kSlabs, int kEights, class Stage, class Release>
__device__ __forceinline__ void DecodeAndMultiply(const PackedPanels& weights, int activations_at,
                                                  int panels, float (&sums)[kEights][4],
                                                  Stage& stage, Release release) {
  using T = typename Decode::T;
  constexpr int kSlabChunks = many_rows::kSlabK / kChunkK, kChunks = kSlabs * kSlabChunks;
  constexpr int kBatchChunks = kChunks == kSlabChunks ? 1 : kSlabChunks;
  constexpr int kGroupChunks = kFine ? 1 : kCoarseChunks, kStepBytes = 16 * sizeof(T);
  const ScaleFormat& format = weights.format;
  const ScaleReader reader(format);
  const int own_values = weights.OwnValues() + PieceOffset(kChunks * Decode::kChunkBytes);
  const int own_records = weights.OwnRecords();
  const auto ring = ptx::WgmmaOperand::At(many_rows::SharedLayout::Address(activations_at), 0);
  ptx::Fragment pieces[kChunks / Decode::kPieceChunks], operands[2][2 * kBatchChunks];
  Decode decoder;
  ptx::Barrier last_empty = {};

  ptx::FenceOperand(sums);
  int panel = 0;
#pragma unroll 1
  do {
    const auto activations = ring.Skip(stage.Offset());
    stage.Full().Wait(stage.phase);
#pragma unroll
    for (int i = 0; i < kChunks / Decode::kPieceChunks; ++i) {
      pieces[i] = ptx::LoadMatrices(stage.Address() + own_values + i * kPieceBytes);
    }
#pragma unroll
    for (int first = 0; first < kChunks; first += kBatchChunks) {
      auto& own = operands[first / kBatchChunks % 2];
#pragma unroll
      for (int chunk = first; chunk < first + kBatchChunks; ++chunk) {
        if (chunk % kGroupChunks == 0) {
          const uint32_t record = stage.Address() + own_records + format.OffsetOf(chunk);
          decoder = Decode::Read(format, reader, record, weights.scale_bytes);
        }
        decoder.template Decode<true>(pieces[chunk / Decode::kPieceChunks],
                                      chunk % Decode::kPieceChunks, own + 2 * (chunk - first));
      }
      ptx::FenceOperand(own);
      ptx::WgmmaFence();
#pragma unroll
      for (int step = 2 * first; step < 2 * (first + kBatchChunks); ++step) {
        const int offset = step / 4 * kRows * many_rows::kSlabRowBytes + step % 4 * kStepBytes;
        ptx::Wgmma<T, kRows, false>(sums, own[step - 2 * first], activations.Skip(offset),
                                    panel > 0 || step > 0);
      }
      ptx::WgmmaCommit();
      ptx::WgmmaWait<1>();
      if (first == 0 && panel > 0) release(last_empty);
    }
    last_empty = stage.Empty();
    stage.Advance();
  } while (++panel < panels);
  ptx::WgmmaWait<0>();
  ptx::FenceOperand(sums);
  release(last_empty);

  if (Decode::kScaledFactor == 1 && !format.is_whole_row()) return;
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) sums[i / 4][i % 4] *= decoder.FinalFactor(format, i / 2 % 2);
}

// Calls back with the decoder for that loop, and with whether the groups are fine.
template <class Callback>
Status DispatchDecoder(const QuantizedGemm& op, Callback callback) {
  return DispatchFormats(op, [&](auto type, auto is_fp8) {
    using T = typename decltype(type)::type;
    constexpr bool kFp8 = decltype(is_fp8)::value;
    if (ScaleFormat::Of(op).is_fine()) return callback(Type<Decoder<T, kFp8>>{}, std::true_type{});
    if constexpr (!kFp8 && std::is_same_v<T, __nv_bfloat16>) {
      if (!op.has_zeros()) return callback(Type<Decoder<T, kFp8, true>>{}, std::false_type{});
    }
    return callback(Type<Decoder<T, kFp8>>{}, std::false_type{});
  });
}

}  // namespace infiniops::cuda::gemm::quantized
