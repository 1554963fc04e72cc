#include "providers/cuda/gemm/hopper/kernel.cuh"
#include "providers/cuda/gemm/hopper/multiply.cuh"
#include "providers/cuda/gemm/hopper/tensor_maps.cuh"

namespace infiniops::cuda::gemm::hopper {
namespace {

// A longer row, or a second one, is normalised sooner by a kernel of its own. That kernel costs
// next to nothing, because this one fills its ring meanwhile.
constexpr int kMaxNormK = 4096;

int PaddedRows(int64_t rows) { return rows <= 8 ? 8 : rows <= 16 ? 16 : rows <= 32 ? 32 : 64; }

// The launch configuration of one call.
struct GemmPlan {
  int tiles, tile_columns;
  Layout layout;
  LaunchShape shape;
};

// The narrowest tiles that keep the grid within one wave. With whole ones, many SMs would have one
// block and the others two. That pays only for wide products, which are split at most in two.
int EvenTileColumns(int width, int splits, int room) {
  constexpr int kStep = 8, kFewest = 40;
  if (splits > 2) return kTileColumns;
  return std::clamp<int>(RoundUp(CeilDiv(width, room / splits), kStep), kFewest, kTileColumns);
}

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
  layout.tile_step = fold.gate ? width : kTileColumns;
  layout.panels = CeilDiv(op.size_k(), kPanelK);
  layout.panel_bytes = tiles * kTileBytes + (fold.norm ? 0 : rows * kPanelRowBytes);

  const auto splits_for = [&](int blocks_per_sm) {
    return SplitsToFill(blocks_per_sm, CeilDiv(width, kTileColumns << is_wide), layout.panels,
                        device);
  };
  // Two blocks on an SM, or three if they fill it better and have room for a ring.
  const int blocks_per_sm = rows <= 16 && 2 * splits_for(3) > 3 * splits_for(2) ? 3 : 2;
  layout.splits = Divisor::Of(splits_for(blocks_per_sm));
  const int tile_columns =
      op.trans_b ? EvenTileColumns(width, layout.splits.value, blocks_per_sm * device.sm_count)
                 : kTileColumns;
  layout.block_columns = tile_columns << is_wide;
  layout.loaded_bytes = (tiles * tile_columns + (fold.norm ? 0 : op.rows())) * kPanelRowBytes;

  const int bytes = BlockBytes(blocks_per_sm, device);
  const int norm_bytes = fold.norm ? NormBytes(CeilDiv(layout.panels, layout.splits.value)) : 0;
  const int ring_panels =
      (bytes - norm_bytes - static_cast<int>(sizeof(SharedState))) / layout.panel_bytes;
  layout.stage_panels = ring_panels >= 4 ? 2 : 1;
  layout.stages = std::min(ring_panels / layout.stage_panels, kMaxStages);
  layout.norm_at = layout.stages * layout.stage_panels * layout.panel_bytes;
  layout.state_at = layout.norm_at + norm_bytes;

  const int64_t clusters = CeilDiv(width, layout.block_columns);
  LaunchShape shape{clusters * layout.splits.value, dim3(kThreads), bytes};
  shape.cluster_blocks = layout.splits.value;
  return {tiles, tile_columns, layout, shape};
}

template <class T>
Status Describe(const GemmFold& fold, const GemmPlan& plan, const Context& context,
                GemmParams<T>& params) {
  const Gemm& op = fold.gemm;
  INFINIOPS_TRY(TmaTensorOfWeights(op, plan.tile_columns).Encode(params.weights, context));
  if (fold.norm) return {};
  return TmaTensorOfActivations(op.a, op.rows()).Encode(params.activations, context);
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
  if (fold.norm && (op.rows() > 1 || op.size_k() > kMaxNormK)) return false;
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
    INFINIOPS_TRY(Describe(fold, plan, context, params));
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
