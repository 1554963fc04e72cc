// Attention for many query rows on Hopper, in a build for sm_90a.
//
//   tile   128 or 192 query rows of one sequence.
//   step   128 or 64 keys, which a tile takes in at once.
//   task   a tile and its steps; or some of them, a piece, if the tile is split.
//   turn   a task for one KV head.
//
// PlannerKernel lists the tasks. AttentionKernel has one block on each multiprocessor, which takes
// turns until none is left. MergeKernel joins the pieces.
#pragma once

#include "providers/cuda/attention/hopper/consumer.cuh"
#include "providers/cuda/attention/hopper/loader.cuh"
#include "providers/cuda/attention/hopper/scheduler.cuh"

namespace infiniops::cuda::attention::hopper {

// The first warpgroup only feeds the others, and hands them most of its registers.
template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    AttentionKernel(const __grid_constant__ AttentionParams<T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  ptx::AllowNextKernel();  // The planner has seen to what the scheduler reads before its wait.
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
