// The grouped product for sm_90a: the warps, ring and weights of gemm/many_rows/, on the jobs of a
// table. tiles.cuh has the terms.
//
// The pairs of blocks take the jobs in turn, and a pair shares a job's activations. Each job loads
// and multiplies only as many rows as its tile has, rounded up to a height that has a loop. The
// rows past its end belong to other groups, and their sums are dropped.
#pragma once

#include "providers/cuda/gemm/hopper/tensor_maps.cuh"
#include "providers/cuda/gemm/many_rows/kernel.cuh"
#include "providers/cuda/grouped/multiply.cuh"

namespace infiniops::cuda::grouped::hopper {

using namespace gemm::many_rows;

constexpr int kHeights = kMaxTileRows / kHeightStep;

// If all tiles are short, the sums take so few registers that two blocks fit an SM.
template <class Weights>
constexpr int kBlocksPerSm = kGreatestTileRows<Weights> == kHeightStep ? 2 : 1;

// The parameters of GroupedKernel.
template <class Weights, class T>
struct GroupedParams {
  Weights weights;
  // For a tile of up to 16, 32, ... rows: its height, and a map whose box is half of that.
  CUtensorMap activations[kHeights];
  uint16_t heights[kHeights];
  TileTable table;
  Divisor columns;
  int ring_rows;                            // The greatest height.
  int result_columns, second_half, panels;  // As in a Schedule.
  SharedLayout layout;
  StagedOutput<T> output;
  LayerIndex layer;
  EarlyReads early;
};

// A job, in the terms of the gemm.
template <class T>
struct Placed {
  Job job;
  Schedule schedule = {};
  Segment segment = {};
  StagedOutput<T> output;

  template <class Params>
  __device__ __forceinline__ Placed(const Params& params, const Job& own)
      : job(own), output(params.output) {
    job.rows = Uniform(job.rows);
    schedule.tile_rows = params.heights[HeightIndex()];
    segment.first_row = job.first_row;
    segment.first_column = (kPairBlocks * job.column + RankInPair()) * params.result_columns;
    segment.end_panel = params.panels;
    output.rows = job.first_row + job.rows;
    output.c.data = nullptr, output.alpha = 1;  // As constants, they remove code.
  }

  __device__ __forceinline__ int HeightIndex() const {
    return static_cast<unsigned>(job.rows - 1) / kHeightStep;
  }
};

// This block's jobs. Each warp walks them for itself, and loads the next one's entry ahead.
template <class Weights, class T>
class Turns {
 public:
  __device__ __forceinline__ Turns(const GroupedParams<Weights, T>& params)
      : params_(params),
        entry_(params.table.Fetch(index_, params.columns)),
        end_(Uniform(params.table.Tiles()) * params.columns.value) {}

  __device__ __forceinline__ bool empty() const { return index_ >= end_; }

  __device__ __forceinline__ Placed<T> Next() {
    const Placed<T> placed(params_, TileTable::JobOf(entry_, index_, params_.columns));
    index_ += gridDim.x / kPairBlocks;
    entry_ = params_.table.Fetch(index_, params_.columns);
    return placed;
  }

 private:
  const GroupedParams<Weights, T>& params_;
  unsigned index_ = blockIdx.x / kPairBlocks;
  uint4 entry_;
  unsigned end_;
};

template <class Weights, class T>
__device__ __forceinline__ void ProduceJobs(const GroupedParams<Weights, T>& params) {
  constexpr uint16_t kBothBlocks = 0b11;
  const Weights& weights = params.weights;
  const int layer = params.layer.Read();
  const auto again = ptx::CachePolicy::Of(/*is_read_once=*/false);
  Stage stage{params.layout};
  bool has_waited = false;
#pragma unroll 1
  for (Turns turns(params); !turns.empty();) {
    const Placed<T> placed = turns.Next();
    const CUtensorMap& activations = params.activations[placed.HeightIndex()];
    const int height = placed.schedule.tile_rows, own_row = RankInPair() * (height >> 1);
    const int group = Uniform(placed.job.group), first_row = Uniform(placed.job.first_row);
    const int column = Uniform(placed.segment.first_column);
    const auto policy = ptx::CachePolicy::Of(/*is_read_once=*/!Uniform(placed.job.shares_group));

    const auto load_weights = [&](const Stage& stage, int panel) {
      stage.Full().ArriveExpecting(2 * weights.loaded_half_bytes +
                                   weights.slabs * height * kSlabRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights.ForEachBox(column + half * params.second_half, panel, group,
                           [&](const CUtensorMap& map, int4 corner, int offset) {
                             corner.w = layer;
                             ptx::TmaLoad(stage.Address() + half * weights.half_bytes + offset, map,
                                          corner, stage.Full(), policy);
                           });
      }
    };
    const auto load_activations = [&](int panel) {
      uint32_t target = stage.Address() + 2 * weights.half_bytes + own_row * kSlabRowBytes;
      int4 corner = make_int4(panel * weights.slabs * kSlabK, first_row + own_row, 0, 0);
#pragma unroll 1
      for (int slab = 0; slab < weights.slabs; ++slab) {
        ptx::TmaMulticast(target, activations, corner, stage.Full(), again, kBothBlocks);
        target += height * kSlabRowBytes, corner.x += kSlabK;
      }
    };

    int panel = 0;
    if (!has_waited) {
      const int end_early = min(params.layout.stages, params.panels);
      if (ptx::ElectOne()) ptx::PrefetchTensorMap(activations);
#pragma unroll 1
      for (Stage early = stage; panel < end_early; ++panel, early.Advance()) {
        if (ptx::ElectOne()) load_weights(early, panel);
      }
      ptx::WaitForPreviousKernel();
#pragma unroll 1
      for (panel = 0; panel < end_early; ++panel, stage.Advance()) {
        if (ptx::ElectOne()) load_activations(panel);
      }
      has_waited = true;
    }
#pragma unroll 1
    for (; panel < params.panels; ++panel, stage.Advance()) {
      stage.Empty().Wait(stage.phase ^ 1);
      if (ptx::ElectOne()) {
        load_weights(stage, panel);
        load_activations(panel);
      }
    }
  }
}

// For rings whose heights have the same capacity for sums as `kRows`, which is their greatest.
template <int kRows, class Weights, class T>
__device__ __forceinline__ void ConsumeJobs(const GroupedParams<Weights, T>& params) {
  if constexpr (constexpr int kLower = GreatestOfLowerCapacity<Weights>(kRows); kLower > 0) {
    if (params.ring_rows <= kLower) return ConsumeJobs<kLower>(params);
  }
  Stage stage{params.layout};
  Sums<Weights::CapacityOf(kRows) / 8> sums = {};
  Turns turns(params);
  ptx::WaitForPreviousKernel();
  for (int phase = 0; !turns.empty(); ++phase) {
    const Placed<T> placed = turns.Next();
    const Staging staging{placed.schedule, params.layout};
    AccumulateRows<kRows>(params.weights, {placed.schedule, placed.segment, 0}, sums, stage);
    params.layout.Ready().Wait(phase);
    placed.output.Finish(staging, placed.segment, sums, /*poisoned=*/false);
    params.layout.Staged().Arrive();
    if (turns.empty()) {  // Nothing hides the last tile, so they help.
      params.layout.Staged().Wait(phase);
      placed.output.Store(staging, placed.segment, threadIdx.x, kConsumers + kStorers);
    }
  }
}

template <class Weights, class T>
__device__ __forceinline__ void StoreJobs(const GroupedParams<Weights, T>& params) {
  Turns turns(params);
  ptx::WaitForPreviousKernel();
  for (int phase = 0; !turns.empty(); ++phase) {
    const Placed<T> placed = turns.Next();
    params.layout.Ready().Arrive();
    params.layout.Staged().Wait(phase);
    const int helpers = turns.empty() ? kConsumers : 0;
    placed.output.Store({placed.schedule, params.layout}, placed.segment,
                        helpers + threadIdx.x - kConsumers, helpers + kStorers);
  }
}

template <class Weights, class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<Weights>)
    GroupedKernel(const __grid_constant__ GroupedParams<Weights, T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr bool kIsShort = kBlocksPerSm<Weights> == 2;  // A thread then starts with 80 registers.
  const int warp = WarpIndex();
  if (warp == kProducerWarp && ptx::ElectOne()) {
    params.weights.ForEachBox(
        0, 0, 0, [](const CUtensorMap& map, int4, int) { ptx::PrefetchTensorMap(map); });
  }
  InitBarriers(params.layout);
  params.early.Begin();

  if (warp < kConsumerWarps) {
    ptx::GrowRegisters<kIsShort ? 96 : kConsumerRegisters<Weights>>();
    ConsumeJobs<kGreatestTileRows<Weights>>(params);
  } else {
    ptx::ShrinkRegisters<kIsShort ? 48 : kOtherRegisters<Weights>>();
    if (warp == kProducerWarp) {
      ProduceJobs(params);
    } else {
      StoreJobs(params);
    }
  }
  MeetInPair();  // Another block may still arrive at this one's barriers.
#endif
}

// The least height for `rows` that has a loop with this capacity for sums. 0 is any capacity.
template <class Weights>
int HeightFor(int rows, int sums_capacity = 0) {
  const auto fits = [&](int height) {
    return Weights::HasTileRows(height) &&
           (!sums_capacity || Weights::CapacityOf(height) == sums_capacity);
  };
  while (!fits(rows)) rows += kHeightStep;
  return rows;
}

template <class T, class Weights, class Op>
Status LaunchGrouped(const Grouped<Op>& product, LayerIndex layer, const Context& context) {
  const Op& op = product.fold.gemm;
  const bool gated = product.fold.gate.has_value();
  GroupedParams<Weights, T> params = {};
  params.table = product.table, params.layer = layer, params.early = product.early;
  params.output = StagedOutput<T>::Of(product.fold);
  params.ring_rows = HeightFor<Weights>(product.table.capacity);
  params.result_columns = gated ? kHalfColumns : kTileColumns;
  params.second_half = gated ? params.output.width : kHalfColumns;
  INFINIOPS_TRY(NumberJobs(product.table,
                           CeilDiv(params.output.width, kPairBlocks * params.result_columns),
                           params.columns));

  Schedule schedule = {};
  schedule.slabs = Weights::SlabsOf(params.ring_rows);
  INFINIOPS_TRY(params.weights.Describe(op, schedule, context));
  params.panels = CeilDiv(op.size_k(), schedule.slabs * kSlabK);
  Device share = context.device;
  share.shared_bytes_per_sm /= kBlocksPerSm<Weights>, share.sm_count *= kBlocksPerSm<Weights>;
  params.layout = SharedLayout::Of(params.ring_rows, params.weights, share);
  for (int index = 0; index < product.table.capacity / kHeightStep; ++index) {
    params.heights[index] =
        HeightFor<Weights>((index + 1) * kHeightStep, Weights::CapacityOf(params.ring_rows));
    INFINIOPS_TRY(gemm::TmaTensorOfActivations(op.a, params.heights[index] / kPairBlocks)
                      .Encode(params.activations[index], context));
  }

  const int pairs = std::min(std::max(share.sm_count / kPairBlocks, 1),
                             product.table.most_tiles * params.columns.value);
  LaunchShape shape{pairs * kPairBlocks, dim3(kThreads), params.layout.bytes()};
  shape.cluster_blocks = kPairBlocks;
  return Launch<GroupedKernel<Weights, T>>(context, shape, params);
}

}  // namespace infiniops::cuda::grouped::hopper
