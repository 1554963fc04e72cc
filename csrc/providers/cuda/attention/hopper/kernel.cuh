// Prefill attention for sm_90a, a persistent warp-specialised kernel in the style of
// FlashAttention-3.
//
//   tile        128 or 192 query rows of one sequence.
//   step        the 128 or 64 keys that one iteration of the main loop takes.
//   segment     16 adjacent keys, the unit in which pages are looked up and copied.
//   task        a tile with all its steps or, under split-KV, with one split of them.
//   work item   a task for one KV head.
//
// PlannerKernel lists the tasks. AttentionKernel has one block on each SM, which takes work items
// until none is left. MergeKernel merges the splits.
#pragma once

#include "providers/cuda/attention/hopper/consumer.cuh"
#include "providers/cuda/attention/hopper/loader.cuh"
#include "providers/cuda/attention/hopper/scheduler.cuh"

namespace infiniops::cuda::attention::hopper {

// The first warpgroup is the producer: one scheduler warp and three loader warps. It gives most of
// its registers to the other warpgroups, the consumers.
template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    AttentionKernel(const __grid_constant__ AttentionParams<T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  ptx::AllowNextKernel();  // The planner has waited for all that the scheduler reads early.
  const int warp = WarpIndex();
  if (threadIdx.x == 0) SharedMemory<Shape>::InitBarriers();
  if (warp == 1 && threadIdx.x % kWarpSize < 2 && params.load_method < LoadMethod::kGather) {
    ptx::PrefetchTensorMap(params.kv[threadIdx.x % 2].map);
  }
  __syncthreads();
  if (warp < 4) {
    ptx::ShrinkRegisters<Shape::kProducerRegisters>();
    if (warp == 0) {
      Schedule<T, Shape>(params);
    } else {
      Loader<T, Shape>(params, warp - 1).Run();
    }
  } else {
    ptx::GrowRegisters<Shape::kConsumerRegisters>();
    Consumer<T, Shape>(params, warp - 4).Run();
  }
#endif
}

}  // namespace infiniops::cuda::attention::hopper
