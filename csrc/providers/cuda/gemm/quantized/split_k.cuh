// Quantised gemm for up to 32 rows, for sm_90a. It divides its work as hopper/kernel.cuh does, and
// ends in the same way. But a panel has 128 or 256 values along K, and each tile has a warpgroup of
// its own, since it takes many warps to decode the weights as fast as they arrive.
#pragma once

#include "providers/cuda/gemm/hopper/output.cuh"
#include "providers/cuda/gemm/quantized/decoding_loop.cuh"
#include "providers/cuda/ptx/tma.cuh"

namespace infiniops::cuda::gemm::quantized {

constexpr int kSplitKWarpgroupsPerSm = 4;

template <int kRowsValue, int kTilesValue, int kSlabsValue>
struct SplitKShape {
  static constexpr int kRows = kRowsValue, kTiles = kTilesValue, kSlabs = kSlabsValue;
};

// The parameters of SplitKKernel.
template <class T>
struct SplitKParams {
  PackedPanels weights;
  CUtensorMap activations;
  hopper::Layout layout;
  int activations_at;  // In a stage.
  hopper::Output<T> output;
  LayerIndex layer;
  EarlyReads early;  // Of the weights.
};

template <class Shape, class T>
__device__ __forceinline__ void ProducePanels(const SplitKParams<T>& params,
                                              const hopper::BlockWork& work, int layer) {
  using hopper::Stage;
  const hopper::Layout& layout = params.layout;
  const auto once = ptx::CachePolicy::Of(/*is_read_once=*/true);
  const auto load_weights = [&](const Stage& stage, int panel) {
    stage.Full().ArriveExpecting(layout.loaded_bytes);
#pragma unroll
    for (int tile = 0; tile < Shape::kTiles; ++tile) {
      const uint32_t target = stage.Address() + tile * params.weights.half_bytes;
      params.weights.ForEachBox(work.first_column + tile * layout.tile_step,
                                work.first_panel + panel, layer,
                                [&](const CUtensorMap& map, int4 corner, int offset) {
                                  ptx::TmaLoad(target + offset, map, corner, stage.Full(), once);
                                });
    }
  };
  const auto load_activations = [&](const Stage& stage, int panel) {
#pragma unroll
    for (int slab = 0; slab < Shape::kSlabs; ++slab) {
      const int k = ((work.first_panel + panel) * Shape::kSlabs + slab) * many_rows::kSlabK;
      const int offset = params.activations_at + slab * Shape::kRows * many_rows::kSlabRowBytes;
      ptx::TmaLoad(stage.Address() + offset, params.activations, make_int4(k, 0, 0, 0),
                   stage.Full());
    }
  };

  const int ring_panels = min(layout.stages, work.panels);
  Stage early{layout}, stage{layout};
#pragma unroll 1
  for (int panel = 0; panel < ring_panels; ++panel, early.Advance()) {
    if (ptx::ElectOne()) load_weights(early, panel);
  }
  if (ptx::ElectOne()) ptx::PrefetchTensorMap(params.activations);
  ptx::WaitForPreviousKernel();
#pragma unroll 1
  for (int panel = 0; panel < work.panels; ++panel, stage.Advance()) {
    stage.Empty().Wait(stage.phase ^ 1);
    if (!ptx::ElectOne()) continue;
    if (panel >= ring_panels) load_weights(stage, panel);
    load_activations(stage, panel);
  }
}

template <class Decode, bool kFine, class Shape>
__global__ void __launch_bounds__(Shape::kTiles* hopper::kConsumers + kWarpSize,
                                  kSplitKWarpgroupsPerSm / Shape::kTiles)
    SplitKKernel(const __grid_constant__ SplitKParams<typename Decode::T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kConsumerWarps = Shape::kTiles * hopper::kConsumerWarps;
  const hopper::Layout& layout = params.layout;
  const int warp = WarpIndex();
  if (warp == kConsumerWarps && ptx::ElectOne()) {
    ptx::PrefetchTensorMap(params.weights.values);
    ptx::PrefetchTensorMap(params.weights.scales);
  }
  if (threadIdx.x < layout.stages) {
    const hopper::Stage stage{layout, static_cast<int>(threadIdx.x)};
    stage.Full().Init(1);
    stage.Empty().Init(kConsumerWarps);
    ptx::FenceAsyncProxy();
  }
  __syncthreads();
  params.early.Begin();
  const hopper::BlockWork work(layout);
  // A bad layer's boxes lie outside the weights, and arrive as zeros.
  const int layer = params.layer.Read();
  if (warp < kConsumerWarps) {
    params.output.template PrefetchBias<Shape>(layout, work);
    ptx::WaitForPreviousKernel();
    float sums[1][Shape::kRows / 8][4] = {};
    hopper::Stage stage{layout};
    DecodeAndMultiply<Decode, kFine, Shape::kRows, Shape::kSlabs>(
        params.weights, params.activations_at, work.panels, sums[0], stage, [](ptx::Barrier empty) {
          if (threadIdx.x % kWarpSize == 0) empty.Arrive();
        });
    ptx::WaitAtNamedBarrier(1, kConsumerWarps * kWarpSize);
    params.output.template StorePartialSums<Shape>(sums);
  } else {
    ProducePanels<Shape>(params, work, layer);
  }
  params.output.template Finish<Shape>(layout, work, layer == LayerIndex::kBad);
#endif
}

}  // namespace infiniops::cuda::gemm::quantized
