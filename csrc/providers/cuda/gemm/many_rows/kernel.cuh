// Persistent, warp-specialised gemm for many rows, for sm_90a. schedule.cuh has the terms.
//
//   producer    one warp, which fills a ring of panels by TMA. It requests the first weights
//               before it waits for the previous kernel.
//   consumers   two warpgroups, which run wgmma on a half of the tile's columns each.
//   storers     three warps, which write a finished tile while the consumers compute the next.
//
// The operands are swapped, so a tile's rows are wgmma's columns. Those come in steps of 16, so 400
// rows cost as 416, where tiles of 128 rows would make them 512.
//
// The kernel knows neither the format of the `Weights` nor what the `Output` does with the sums.
// dense_weights.cuh explains the members of a `Weights`.
#pragma once

#include "providers/cuda/gemm/many_rows/main_loop.cuh"
#include "providers/cuda/gemm/many_rows/partial_sums.cuh"
#include "providers/cuda/gemm/many_rows/staged_output.cuh"
#include "providers/cuda/ptx/cluster.cuh"
#include "providers/cuda/ptx/tma.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::gemm::many_rows {

// The parameters of ManyRowsKernel.
template <class Weights, class Output>
struct ManyRowsParams {
  Weights weights;
  CUtensorMap activations;  // Its box is a tile's rows, or half of them if two blocks share them.
  Schedule schedule;
  SharedLayout layout;
  PartialSums partial_sums;
  Output output;
  LayerIndex layer;
  EarlyReads early;  // Of the weights.
};

// Issuing a panel's loads can take longer than its products do. So what the pair shares is a
// constant, and the whole warp runs the loop, which keeps it in uniform registers.
template <bool kSharesWeights, class Params>
__device__ __forceinline__ void Produce(const Params& params, int layer) {
  const auto& weights = params.weights;
  const Schedule& schedule = params.schedule;
  // Of the operand that they share, each block loads one half for both.
  constexpr uint16_t kBothBlocks = 0b11;
  const int own_half = RankInPair();
  // The jobs that read the same weights do so together, so the L2 should keep the activations.
  const auto once = ptx::CachePolicy::Of(/*is_read_once=*/true);
  const auto again = ptx::CachePolicy::Of(/*is_read_once=*/false);

  const auto load_weights = [&](const Stage& stage, const Segment& segment, int panel) {
    const auto load_half = [&](int half) {
      weights.ForEachBox(
          segment.first_column + half * schedule.second_half, panel, layer,
          [&](const CUtensorMap& map, int4 corner, int offset) {
            const uint32_t target = stage.Address() + half * weights.half_bytes + offset;
            if constexpr (kSharesWeights) {
              ptx::TmaMulticast(target, map, corner, stage.Full(), once, kBothBlocks);
            } else {
              ptx::TmaLoad(target, map, corner, stage.Full(), once);
            }
          });
    };
    stage.Full().ArriveExpecting(params.layout.loaded_bytes);
    load_half(kSharesWeights ? own_half : 0);
    if constexpr (!kSharesWeights) load_half(1);
  };
  const auto load_activations = [&](const Stage& stage, const Segment& segment, int panel) {
    const int row = kSharesWeights ? 0 : own_half * (schedule.tile_rows >> 1);
    uint32_t target = stage.Address() + 2 * weights.half_bytes + row * kSlabRowBytes;
    int4 corner = make_int4(panel * weights.slabs * kSlabK, segment.first_row + row, 0, 0);
#pragma unroll 1
    for (int slab = 0; slab < weights.slabs; ++slab) {
      if constexpr (kSharesWeights) {
        ptx::TmaLoad(target, params.activations, corner, stage.Full());
      } else {
        ptx::TmaMulticast(target, params.activations, corner, stage.Full(), again, kBothBlocks);
      }
      target += schedule.tile_rows * kSlabRowBytes, corner.x += kSlabK;
    }
  };

  Segments segments(schedule);
  Segment segment = segments.Next();
  const int end_early = min(segment.first_panel + params.layout.stages, segment.end_panel);
  Stage stage{params.layout}, early = stage;
#pragma unroll 1
  for (int panel = segment.first_panel; panel < end_early; ++panel, early.Advance()) {
    if (ptx::ElectOne()) load_weights(early, segment, panel);
  }
  ptx::WaitForPreviousKernel();
  int panel = segment.first_panel;
#pragma unroll 1
  for (; panel < end_early; ++panel, stage.Advance()) {
    if (ptx::ElectOne()) load_activations(stage, segment, panel);
  }
  while (true) {
#pragma unroll 1
    for (; panel < segment.end_panel; ++panel, stage.Advance()) {
      stage.Empty().Wait(stage.phase ^ 1);
      if (ptx::ElectOne()) {
        load_weights(stage, segment, panel);
        load_activations(stage, segment, panel);
      }
    }
    if (segments.empty()) return;
    segment = segments.Next();
    panel = segment.first_panel;
  }
}

// The next lower height that the weights have a loop for, if it has the same capacity. Else 0.
template <class Weights>
constexpr int LowerOfSameCapacity(int rows) {
  const int lower = LowerTileRows<Weights>(rows);
  return Weights::CapacityOf(lower) == Weights::CapacityOf(rows) ? lower : 0;
}

template <int kRows, class Weights, int kEights>
__device__ __forceinline__ void AccumulateRows(const Weights& weights, const Work& work,
                                               Sums<kEights>& sums, Stage& stage) {
  if constexpr (constexpr int kLower = LowerOfSameCapacity<Weights>(kRows); kLower > 0) {
    if (work.schedule.tile_rows < kRows) return AccumulateRows<kLower>(weights, work, sums, stage);
  }
  weights.template Accumulate<kRows>(work, sums, stage);
}

// For tiles of `kRows`, and the lower ones of the same capacity.
template <int kRows, class Params>
__device__ __forceinline__ void Consume(const Params& params, int layer) {
  const Staging staging{params.schedule, params.layout};
  Stage stage{params.layout};
  Sums<decltype(params.weights)::CapacityOf(kRows) / 8> sums = {};
  ptx::WaitForPreviousKernel();
  Segments segments(params.schedule);
  for (int phase = 0; !segments.empty(); ++phase) {
    const Segment segment = segments.Next();
    AccumulateRows<kRows>(params.weights, {params.schedule, segment, layer}, sums, stage);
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

template <class Weights>
constexpr int kGreatestTileRows = LowerTileRows<Weights>(kMaxTileRows + kGroupRows);

// The greatest height whose capacity is below that of `rows`, or 0.
template <class Weights>
constexpr int GreatestOfLowerCapacity(int rows) {
  while (LowerOfSameCapacity<Weights>(rows)) rows = LowerOfSameCapacity<Weights>(rows);
  return LowerTileRows<Weights>(rows);
}

template <class Weights, int kRows = kGreatestTileRows<Weights>, class Params>
__device__ __forceinline__ void ConsumeRows(const Params& params, int layer) {
  if constexpr (constexpr int kLower = GreatestOfLowerCapacity<Weights>(kRows); kLower > 0) {
    if (params.schedule.tile_rows <= kLower) return ConsumeRows<Weights, kLower>(params, layer);
  }
  Consume<kRows>(params, layer);
}

template <class Params>
__device__ __forceinline__ void StoreTiles(const Params& params) {
  const Staging staging{params.schedule, params.layout};
  ptx::WaitForPreviousKernel();
  Segments segments(params.schedule);
  for (int phase = 0; !segments.empty(); ++phase) {
    // Through a shuffle, so that the compiler does not hold all that follows from it in registers.
    const int storer = (WarpIndex() - kConsumerWarps) * kWarpSize + threadIdx.x % kWarpSize;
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

constexpr int kProducerWarp = kConsumerWarps + kStorerWarps;

// A thread starts with 168.
template <class Weights>
constexpr int kConsumerRegisters = Weights::kCosts.decoding_rows ? 216 : 208;
template <class Weights>
constexpr int kOtherRegisters = 3 * 168 - 2 * kConsumerRegisters<Weights>;

__device__ __forceinline__ void MeetInPair() {
  ptx::ArriveInClusterRelaxed();
  ptx::WaitForCluster();
}

// For all threads of both blocks.
__device__ __forceinline__ void InitBarriers(const SharedLayout& layout) {
  const Stage stage{layout, static_cast<int>(threadIdx.x)};
  if (stage.index < layout.stages) {
    stage.Full().Init(1);
    stage.Empty().Init(kPairBlocks * kConsumerWarps);
    if (threadIdx.x == 0) {
      layout.Ready().Init(kStorers);
      layout.Staged().Init(kConsumers);
    }
    ptx::FenceBarrierInit();
  }
  __syncthreads();
  MeetInPair();
}

template <class Params>
__global__ void __launch_bounds__(kThreads, 1)
    ManyRowsKernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Weights = decltype(params.weights);
  const int warp = WarpIndex();
  const bool produces = warp == kProducerWarp;
  if (produces && ptx::ElectOne()) {
    params.weights.ForEachBox(
        0, 0, 0, [](const CUtensorMap& map, int4, int) { ptx::PrefetchTensorMap(map); });
    ptx::PrefetchTensorMap(params.activations);
  }
  InitBarriers(params.layout);
  params.early.Begin();
  // A bad layer's boxes lie outside the weights, and arrive as zeros.
  const int layer = params.layer.Read();

  if (warp < kConsumerWarps) {
    ptx::GrowRegisters<kConsumerRegisters<Weights>>();
    ConsumeRows<Weights>(params, layer);
  } else {
    ptx::ShrinkRegisters<kOtherRegisters<Weights>>();
    if (!produces) {
      StoreTiles(params);
    } else if (params.schedule.shares_weights) {
      Produce<true>(params, layer);
    } else {
      Produce<false>(params, layer);
    }
  }
  MeetInPair();  // Another block may still arrive at this one's barriers.
#endif
}

}  // namespace infiniops::cuda::gemm::many_rows
