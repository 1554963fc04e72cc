#include "providers/cuda/gemm/hopper/multiply.cuh"
#include "providers/cuda/gemm/hopper/tensor_maps.cuh"
#include "providers/cuda/gemm/quantized/split_k.cuh"

namespace infiniops::cuda::gemm::hopper {
namespace {

template <class Decode, bool kFine, class Shape>
Status LaunchSplitK(const QuantizedGemmFold& fold, const Context& context) {
  using T = typename Decode::T;
  const QuantizedGemm& op = fold.gemm;
  quantized::SplitKParams<T> params = {};
  quantized::PackedPanels& weights = params.weights;
  INFINIOPS_TRY(weights.DescribePanels(op, Shape::kSlabs, kPanelK, context));
  INFINIOPS_TRY(TmaTensorOfActivations(op.a, op.rows()).Encode(params.activations, context));
  constexpr int kActivationBytes = Shape::kSlabs * Shape::kRows * kPanelRowBytes;
  params.activations_at = RoundUp(Shape::kTiles * weights.half_bytes, 1024);
  params.output = Output<T>::Of(fold);
  params.layer = LayerOf(op.layer, op.values);
  params.early = quantized::EarlyReadsOf(fold, context);

  Layout& layout = params.layout;
  layout.block_columns = kTileColumns;
  layout.tile_step = params.output.width;  // Only a gate has a second tile.
  layout.panels = CeilDiv(op.size_k(), Shape::kSlabs * kPanelK);
  layout.stage_panels = 1, layout.panel_bytes = params.activations_at + kActivationBytes;
  layout.loaded_bytes =
      Shape::kTiles * weights.loaded_half_bytes + Shape::kSlabs * op.rows() * kPanelRowBytes;
  const int clusters = CeilDiv(params.output.width, layout.block_columns);
  const auto splits_for = [&](int blocks_per_sm) {
    return SplitsToFill(blocks_per_sm, clusters, layout.panels, context.device);
  };
  // Three blocks on an SM if they fill it better than four, or if four leave no room for a ring.
  int blocks_per_sm = quantized::kSplitKWarpgroupsPerSm / Shape::kTiles;
  if (blocks_per_sm == 4 && (4 * splits_for(3) > 3 * splits_for(4) ||
                             3 * layout.panel_bytes > BlockBytes(4, context.device))) {
    blocks_per_sm = 3;
  }
  layout.splits = Divisor::Of(splits_for(blocks_per_sm));
  const int bytes = BlockBytes(blocks_per_sm, context.device);
  layout.stages = std::min<int>((bytes - sizeof(SharedState)) / layout.panel_bytes, kMaxStages);
  layout.state_at = layout.stages * layout.panel_bytes;

  LaunchShape shape{int64_t{clusters} * layout.splits.value,
                    dim3(Shape::kTiles * kConsumers + kWarpSize), bytes};
  shape.cluster_blocks = layout.splits.value;
  return Launch<quantized::SplitKKernel<Decode, kFine, Shape>>(context, shape, params);
}

}  // namespace

Status Multiply(const QuantizedGemmFold& fold, const Context& context) {
  return quantized::DispatchDecoder(fold.gemm, [&](auto decoder, auto is_fine) {
    const auto launch = [&](auto rows, auto tiles) {
      using Decode = typename decltype(decoder)::type;
      constexpr int kRows = decltype(rows)::value, kTiles = decltype(tiles)::value;
      constexpr bool kFine = decltype(is_fine)::value;
      // Longer panels are faster, where the registers and the ring have room for them.
      constexpr bool kIsLong = !Decode::kFp8 && !kFine && (kRows <= 16 || kTiles == 2);
      using Shape = quantized::SplitKShape<kRows, kTiles, kIsLong ? 4 : 2>;
      return LaunchSplitK<Decode, kFine, Shape>(fold, context);
    };
    const auto with_rows = [&](auto rows) {
      return fold.gate ? launch(rows, Constant<2>{}) : launch(rows, Constant<1>{});
    };
    if (fold.gemm.rows() <= 8) return with_rows(Constant<8>{});
    return fold.gemm.rows() <= 16 ? with_rows(Constant<16>{}) : with_rows(Constant<32>{});
  });
}

}  // namespace infiniops::cuda::gemm::hopper
