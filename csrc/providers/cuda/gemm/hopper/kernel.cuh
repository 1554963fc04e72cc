// Warp-specialised split-K gemm for up to 64 rows, for sm_90a. It is bound by the time to read the
// weights.
//
//   tile    up to 64 columns of the result. The operands are swapped, so these are wgmma's rows.
//   panel   64 values along K, of a block's weights and of the activations.
//   split   one block's part of K. A cluster has all the splits of its tile.
//
// One producer thread fills a ring of panels by TMA, from weights in either layout. It requests the
// first weights before it waits for the previous kernel, so memory stays busy while that kernel
// ends. Four consumer warps run wgmma.
#pragma once

#include "providers/cuda/gemm/hopper/norm.cuh"
#include "providers/cuda/gemm/hopper/output.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::gemm::hopper {

// The parameters of GemmKernel.
template <class T>
struct GemmParams {
  CUtensorMap weights, activations;
  Layout layout;
  FoldedNorm<T> norm;
  Output<T> output;
  LayerIndex layer;
  EarlyReads early;  // Of the weights, the norm's too.
};

template <class T, class Shape>
__device__ __forceinline__ void Produce(const GemmParams<T>& params, const BlockWork& work,
                                        int layer) {
  const Layout& layout = params.layout;
  const auto panels_from = [&](int first) { return min(work.panels - first, layout.stage_panels); };
  const auto load_weights = [&](const Stage& stage, int first) {
    stage.Full().ArriveExpecting(panels_from(first) * layout.loaded_bytes);
#pragma unroll 1
    for (int panel = 0; panel < panels_from(first); ++panel) {
      const int first_k = (work.first_panel + first + panel) * kPanelK;
#pragma unroll
      for (int tile = 0; tile < Shape::kTiles; ++tile) {
        const int column = work.first_column + tile * layout.tile_step;
        const int4 corner = Shape::kKMajor ? make_int4(first_k, column, layer, 0)
                                           : make_int4(column, first_k, layer, 0);
        ptx::TmaLoad(stage.Panel(panel) + tile * kTileBytes, params.weights, corner, stage.Full(),
                     ptx::CachePolicy::Of(/*is_read_once=*/true));
      }
    }
  };
  const auto load_activations = [&](const Stage& stage, int first) {
#pragma unroll 1
    for (int panel = 0; !params.norm.present() && panel < panels_from(first); ++panel) {
      ptx::TmaLoad(stage.Panel(panel) + Shape::kTiles * kTileBytes, params.activations,
                   make_int4((work.first_panel + first + panel) * kPanelK, 0, 0, 0), stage.Full());
    }
  };

  const int ring_panels = min(layout.stages * layout.stage_panels, work.panels);
  Stage early{layout}, stage{layout};
#pragma unroll 1
  for (int first = 0; first < ring_panels; first += layout.stage_panels, early.Advance()) {
    load_weights(early, first);
  }
  if (!params.norm.present()) ptx::PrefetchTensorMap(params.activations);
  ptx::WaitForPreviousKernel();
#pragma unroll 1
  for (int first = 0; first < work.panels; first += layout.stage_panels, stage.Advance()) {
    if (first >= ring_panels) {
      stage.Empty().Wait(stage.phase ^ 1);
      load_weights(stage, first);
    }
    load_activations(stage, first);
  }
}

template <class T, class Shape>
__device__ __forceinline__ void Consume(const GemmParams<T>& params, const BlockWork& work) {
  using ptx::WgmmaOperand;
  constexpr int kStepK = 16, kStepBytes = kStepK * sizeof(T);
  constexpr int kWeightStepBytes = Shape::kKMajor ? kStepBytes : kStepK * kPanelRowBytes;
  const Layout& layout = params.layout;
  const bool is_normed = Shape::kRows == 8 && params.norm.present();
  WgmmaOperand normed = WgmmaOperand::Unswizzled(
      ptx::SharedAddress(ptx::SwizzledShared()) + layout.norm_at, kPacketBytes, kPacketBytes);
  params.output.template PrefetchBias<Shape>(layout, work);
  is_normed ? SharedNorm<T>{params.norm}.Prepare(layout, work) : ptx::WaitForPreviousKernel();

  typename Shape::Sums sums = {};
  Stage stage{layout};
#pragma unroll 1
  for (int left = work.panels; left > 0; left -= layout.stage_panels, stage.Advance()) {
    stage.Full().Wait(stage.phase);
#pragma unroll 1
    for (int panel = 0; panel < min(left, layout.stage_panels); ++panel) {
      const auto weights = WgmmaOperand::At(stage.Panel(panel), 0);
      const auto activations = is_normed ? normed : weights.Skip(Shape::kTiles * kTileBytes);
      normed = normed.Skip(kPanelRowBytes);
      ptx::WgmmaFence();
#pragma unroll
      for (int step = 0; step < kPanelK / kStepK; ++step) {
#pragma unroll
        for (int tile = 0; tile < Shape::kTiles; ++tile) {
          ptx::Wgmma<T, Shape::kRows, false, !Shape::kKMajor>(
              sums[tile], weights.Skip(tile * kTileBytes + step * kWeightStepBytes),
              activations.Skip(step * kStepBytes), true);
        }
      }
      ptx::WgmmaCommit();
      ptx::WgmmaWait<0>();
#pragma unroll
      for (auto& tile_sums : sums) ptx::FenceOperand(tile_sums);
    }
    if (threadIdx.x % kWarpSize == 0) stage.Empty().Arrive();
  }
  SyncConsumers();
  params.output.template StorePartialSums<Shape>(sums);
}

template <class T, class Shape>
__global__ void __launch_bounds__(kThreads, 3)
    GemmKernel(const __grid_constant__ GemmParams<T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Layout& layout = params.layout;
  const int warp = WarpIndex();
  if (warp == kConsumerWarps && ptx::ElectOne()) ptx::PrefetchTensorMap(params.weights);
  if (threadIdx.x < layout.stages) {
    const Stage stage{layout, static_cast<int>(threadIdx.x)};
    stage.Full().Init(1);
    stage.Empty().Init(kConsumerWarps);
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  params.early.Begin();
  const BlockWork work(layout);
  // A bad layer's boxes lie outside the weights, and are never read.
  const int layer = params.layer.Read();
  if (warp < kConsumerWarps) {
    Consume<T, Shape>(params, work);
  } else {
    if (ptx::ElectOne()) Produce<T, Shape>(params, work, layer);
    __syncwarp();
    ptx::WaitForPreviousKernel();
  }
  params.output.template Finish<Shape>(layout, work, layer == LayerIndex::kBad);
#endif
}

}  // namespace infiniops::cuda::gemm::hopper
