// Persistent, warp-specialised gemm for more than 64 rows, for sm_90a. schedule.cuh has the terms.
//
//   producer    one thread, which fills a ring of panels by TMA. It requests the first weights
//               before it waits for the previous kernel.
//   consumers   two warpgroups, which run wgmma on a half of the tile's columns each.
//   storers     three warps, which write a finished tile while the consumers compute the next.
//
// The operands are swapped, so a tile's rows are wgmma's columns. Those come in steps of 16, so 400
// rows cost as 416, where tiles of 128 rows would make them 512.
//
// The main loop knows neither the format of the `Weights` nor what the `Output` does with the sums.
#pragma once

#include "providers/cuda/gemm/many_rows/partial_sums.cuh"
#include "providers/cuda/gemm/many_rows/staged_output.cuh"
#include "providers/cuda/ptx/cluster.cuh"
#include "providers/cuda/ptx/tma.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::gemm::many_rows {

// The parameters of ManyRowsKernel.
template <class WeightsType, class Output>
struct ManyRowsParams {
  using Weights = WeightsType;

  Weights weights;
  CUtensorMap activations;  // Its box is half of a tile's rows.
  Schedule schedule;
  SharedLayout layout;
  PartialSums partial_sums;
  Output output;
  LayerIndex layer;
  EarlyReads early;  // Of the weights.
};

template <class Params>
__device__ __forceinline__ void Produce(const Params& params, int layer) {
  using Weights = typename Params::Weights;
  const Schedule& schedule = params.schedule;
  // Of an operand that two blocks share, each loads one half for both.
  struct Sharers {
    int ranks, own_half;  // A bit for each of them, or 0.
  };
  const BlockPlace place(schedule);
  const Sharers same_columns{schedule.shares_weights * 0b11 << 2 * place.column, place.row};
  const Sharers same_rows{
      schedule.shares_activations * (schedule.shares_weights ? 0b101 << place.row : 0b11),
      place.column};
  const auto load = [&](const Stage& stage, const CUtensorMap& map, Sharers sharers, int offset,
                        int half_bytes, ptx::CachePolicy policy, auto corner_of) {
    const uint32_t target = stage.Address() + offset;
    if (const auto [ranks, half] = sharers; ranks) {
      ptx::TmaMulticast(target + half * half_bytes, map, corner_of(half), stage.Full(), policy,
                        ranks);
    } else {
      ptx::TmaLoad(target, map, corner_of(0), stage.Full(), policy);
      ptx::TmaLoad(target + half_bytes, map, corner_of(1), stage.Full(), policy);
    }
  };
  // The jobs that read the same weights do so together, so the L2 should keep the activations.
  const auto load_weights = [&](const Stage& stage, const Segment& segment, int panel) {
    stage.Full().ArriveExpecting(params.layout.stage_bytes);
    load(stage, params.weights.map, same_columns, 0, Weights::kHalfBytes,
         ptx::CachePolicy::Of(/*is_read_once=*/true), [&](int half) {
           return Weights::Corner(segment.first_column + half * schedule.second_half, panel, layer);
         });
  };
  const auto load_activations = [&](const Stage& stage, const Segment& segment, int panel) {
    const int half_rows = schedule.tile_rows / 2;
    load(stage, params.activations, same_rows, 2 * Weights::kHalfBytes, half_rows * kPanelRowBytes,
         ptx::CachePolicy::Of(/*is_read_once=*/false), [&](int half) {
           return make_int4(panel * kPanelK, segment.first_row + half * half_rows, 0, 0);
         });
  };

  const Segment first = Segments(schedule).Next();
  int requested = min(params.layout.stages, first.end_panel - first.first_panel);
#pragma unroll 1
  for (int index = 0; index < requested; ++index) {
    load_weights(Stage{params.layout, index}, first, first.first_panel + index);
  }
  ptx::WaitForPreviousKernel();
  Stage stage{params.layout};
  for (Segments segments(schedule); !segments.empty();) {
    const Segment segment = segments.Next();
#pragma unroll 1
    for (int panel = segment.first_panel; panel < segment.end_panel; ++panel, stage.Advance()) {
      if (requested > 0) {
        --requested;
      } else {
        stage.Empty().Wait(stage.phase ^ 1);
        load_weights(stage, segment, panel);
      }
      load_activations(stage, segment, panel);
    }
  }
}

// The main loop. A stage is free once the consumers of the whole cluster are done with it.
template <class Weights, int kRows>
__device__ __forceinline__ void Accumulate(Sums& sums, Stage& stage, int panels,
                                           int cluster_blocks) {
  const int lane = threadIdx.x % kWarpSize, half = WarpIndex() / 4;
  const auto ring = ptx::WgmmaOperand::At(SharedLayout::Address(0), 0);
  ptx::Barrier last_empty = {};
  ptx::FenceOperand(sums);
  int panel = 0;
#pragma unroll 1
  do {
    const auto operands = ring.Skip(stage.index * stage.layout.stage_bytes);
    stage.Full().Wait(stage.phase);
    Weights::template Multiply<kRows>(sums, operands.Skip(half * Weights::kHalfBytes),
                                      operands.Skip(2 * Weights::kHalfBytes), panel > 0);
    ptx::WgmmaCommit();
    ptx::WgmmaWait<1>();
    if (panel > 0 && lane < cluster_blocks) last_empty.ArriveInBlock(lane);
    last_empty = stage.Empty();
    stage.Advance();
  } while (++panel < panels);
  ptx::WgmmaWait<0>();
  ptx::FenceOperand(sums);
  if (lane < cluster_blocks) last_empty.ArriveInBlock(lane);
}

template <class Weights, int kRows = kMaxTileRows>
__device__ __forceinline__ void AccumulateRows(const Schedule& schedule, Sums& sums, Stage& stage,
                                               int panels) {
  if constexpr (kRows > kMinTileRows) {
    if (schedule.tile_rows < kRows) {
      return AccumulateRows<Weights, kRows - kGroupRows>(schedule, sums, stage, panels);
    }
  }
  Accumulate<Weights, kRows>(sums, stage, panels, schedule.cluster_blocks());
}

template <class Params>
__device__ __forceinline__ void Consume(const Params& params, int layer) {
  const Staging staging{params.schedule, params.layout};
  Stage stage{params.layout};
  Sums sums = {};
  ptx::WaitForPreviousKernel();
  Segments segments(params.schedule);
  for (int phase = 0; !segments.empty(); ++phase) {
    const Segment segment = segments.Next();
    AccumulateRows<typename Params::Weights>(params.schedule, sums, stage,
                                             segment.end_panel - segment.first_panel);
    params.layout.Ready().Wait(phase);
    if (segment.is_partial) {
      params.partial_sums.Write(sums);
    } else {
      params.partial_sums.AddTo(sums, segment);
      params.output.Finish(staging, segment, sums, layer == LayerIndex::kBad);
    }
    params.layout.Staged().Arrive();
    if (segments.empty() && !segment.is_partial) {  // Nothing hides the last tile, so they help.
      params.layout.Staged().Wait(phase);
      params.output.Store(staging, segment, threadIdx.x, kConsumers + kStorers);
    }
  }
}

template <class Params>
__device__ __forceinline__ void StoreTiles(const Params& params) {
  const Staging staging{params.schedule, params.layout};
  const int storer = threadIdx.x - kConsumers;
  ptx::WaitForPreviousKernel();
  Segments segments(params.schedule);
  for (int phase = 0; !segments.empty(); ++phase) {
    const Segment segment = segments.Next();
    if (!segment.is_partial) params.output.Prepare(staging, segment, storer);
    if (storer == 0) params.partial_sums.Await(segment);
    params.layout.Ready().Arrive();
    params.layout.Staged().Wait(phase);
    if (segment.is_partial) {
      if (storer == 0) params.partial_sums.Announce();
    } else {
      const int helpers = segments.empty() ? kConsumers : 0;
      params.output.Store(staging, segment, helpers + storer, helpers + kStorers);
    }
    ptx::WaitAtNamedBarrier(1, kStorers);
  }
}

template <class Params>
__global__ void __launch_bounds__(kThreads, 1)
    ManyRowsKernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kConsumerRegisters = 208, kOtherRegisters = 88;
  static_assert(2 * kConsumerRegisters + kOtherRegisters == 3 * 168, "a thread starts with 168");
  const int warp = WarpIndex();
  const bool produces = warp == kConsumerWarps + kStorerWarps;
  if (produces && ptx::ElectOne()) {
    ptx::PrefetchTensorMap(params.weights.map);
    ptx::PrefetchTensorMap(params.activations);
  }
  if (threadIdx.x < params.layout.stages) {
    const Stage stage{params.layout, static_cast<int>(threadIdx.x)};
    stage.Full().Init(1);
    stage.Empty().Init(params.schedule.cluster_blocks() * kConsumerWarps);
    if (threadIdx.x == 0) {
      params.layout.Ready().Init(kStorers);
      params.layout.Staged().Init(kConsumers);
    }
    ptx::FenceBarrierInit();
  }
  __syncthreads();
  ptx::ArriveInClusterRelaxed();
  ptx::WaitForCluster();
  params.early.Begin();
  // A bad layer's boxes lie outside the weights, and arrive as zeros.
  const int layer = params.layer.Read();

  if (warp < kConsumerWarps) {
    ptx::GrowRegisters<kConsumerRegisters>();
    Consume(params, layer);
  } else {
    ptx::ShrinkRegisters<kOtherRegisters>();
    if (!produces) {
      StoreTiles(params);
    } else if (ptx::ElectOne()) {
      Produce(params, layer);
    }
    __syncwarp();
  }
  // Another block may still arrive at this one's barriers.
  ptx::ArriveInClusterRelaxed();
  ptx::WaitForCluster();
#endif
}

}  // namespace infiniops::cuda::gemm::many_rows
