#include "providers/cuda/gemm/hopper/kernel.cuh"
#include "providers/cuda/gemm/hopper/multiply.cuh"
#include "providers/cuda/gemm/hopper/tensor_maps.cuh"

namespace infiniops::cuda::gemm::hopper {
namespace {

constexpr int kMaxNormBytes = 33 * 1024;  // Two stages fit beside that.

int PaddedRows(int64_t rows) { return rows <= 8 ? 8 : rows <= 16 ? 16 : rows <= 32 ? 32 : 64; }

// The launch configuration of one call.
struct GemmPlan {
  int tiles;
  Layout layout;
  LaunchShape shape;
};

// Sizes the grid as one wave that fills each SM's shared memory as nearly as it can. So each SM
// gets the same work, and the next kernel's blocks start as these end.
GemmPlan MakePlan(const GemmFold& fold, const Device& device) {
  const Gemm& op = fold.gemm;
  // Longer contiguous reads are faster, so a block takes two tiles if that leaves enough blocks.
  const bool is_wide =
      !fold.gate && !op.trans_b && op.width() >= 3 * kTileColumns * device.sm_count;
  const int rows = PaddedRows(op.rows()), tiles = fold.gate || is_wide ? 2 : 1;
  const int width = fold.gate ? op.width() / 2 : op.width();
  Layout layout;
  layout.block_columns = is_wide ? 2 * kTileColumns : kTileColumns;
  layout.tile_step = fold.gate ? width : kTileColumns;
  const int clusters = CeilDiv(width, layout.block_columns);
  layout.panels = CeilDiv(op.size_k(), kPanelK);
  layout.panel_bytes = tiles * kTileBytes + (fold.norm ? 0 : rows * kPanelRowBytes);

  const auto splits_for = [&](int blocks_per_sm) {
    return SplitsToFill(blocks_per_sm, clusters, layout.panels, device);
  };
  // Two blocks on an SM, or three if they fill it better and have room for a ring.
  const int blocks_per_sm = rows <= 16 && 2 * splits_for(3) > 3 * splits_for(2) ? 3 : 2;
  layout.splits = Divisor::Of(splits_for(blocks_per_sm));

  const int bytes = BlockBytes(blocks_per_sm, device);
  const int norm_bytes =
      fold.norm ? NormBytes(op.rows(), CeilDiv(layout.panels, layout.splits.value)) : 0;
  const int ring_panels =
      (bytes - norm_bytes - static_cast<int>(sizeof(SharedState))) / layout.panel_bytes;
  layout.stage_panels = ring_panels >= 4 ? 2 : 1;
  layout.stages = std::min(ring_panels / layout.stage_panels, kMaxStages);
  layout.norm_at = layout.stages * layout.stage_panels * layout.panel_bytes;
  layout.state_at = layout.norm_at + norm_bytes;

  LaunchShape shape{int64_t{clusters} * layout.splits.value, dim3(kThreads), bytes};
  shape.cluster_blocks = layout.splits.value;
  return {tiles, layout, shape};
}

template <class T>
Status Describe(const GemmFold& fold, const Context& context, GemmParams<T>& params) {
  const Gemm& op = fold.gemm;
  INFINIOPS_TRY(TmaTensorOfWeights(op).Encode(params.weights, context));
  if (fold.norm) return {};
  return TmaTensorOfActivations(op.a, PaddedRows(op.rows())).Encode(params.activations, context);
}

template <class T, int kRows>
Status LaunchRows(const GemmPlan& plan, bool k_major, const GemmParams<T>& params,
                  const Context& context) {
  const auto launch = [&](auto tiles, auto layout) {
    using Shape = GemmShape<kRows, decltype(tiles)::value, decltype(layout)::value>;
    return Launch<GemmKernel<T, Shape>>(context, plan.shape, params);
  };
  const auto with_tiles = [&](auto tiles) {
    return k_major ? launch(tiles, std::true_type{}) : launch(tiles, std::false_type{});
  };
  return plan.tiles == 1 ? with_tiles(Constant<1>{}) : with_tiles(Constant<2>{});
}

}  // namespace

bool Takes(const GemmFold& fold) {
  const Gemm& op = fold.gemm;
  if (fold.branch_norm) return false;
  if (fold.norm && (op.rows() > kMaxNormRows ||
                    NormBytes(op.rows(), CeilDiv(op.size_k(), kPanelK)) > kMaxNormBytes)) {
    return false;
  }
  // A TMA box must start on a multiple of 16 bytes.
  return !fold.gate || (op.trans_b || op.width() / 2 % kPacketK == 0);
}

Status Multiply(const GemmFold& fold, const Context& context) {
  const Gemm& op = fold.gemm;
  const GemmPlan plan = MakePlan(fold, context.device);
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    GemmParams<T> params{
        {},
        {},
        plan.layout,
        FoldedNorm<T>::Of(fold.norm),
        Output<T>::Of(fold),
        LayerOf(op.layer, op.b),
        EarlyReads::Of(context, op.b, op.layer, fold.norm ? fold.norm->weight : Tensor{})};
    INFINIOPS_TRY(Describe(fold, context, params));
    switch (PaddedRows(op.rows())) {
      case 8:
        return LaunchRows<T, 8>(plan, op.trans_b, params, context);
      case 16:
        return LaunchRows<T, 16>(plan, op.trans_b, params, context);
      case 32:
        return LaunchRows<T, 32>(plan, op.trans_b, params, context);
      default:
        return LaunchRows<T, 64>(plan, op.trans_b, params, context);
    }
  });
}

}  // namespace infiniops::cuda::gemm::hopper
