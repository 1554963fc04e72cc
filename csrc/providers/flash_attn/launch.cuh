// Launches the small kernels before and after the library's.
#pragma once

#include "providers/cuda/launch.cuh"
#include "providers/cuda/ptx/dependent_launch.cuh"
#include "providers/flash_attn/plan.h"

namespace infiniops::flash_attn {

template <auto kBody, class Params>
__global__ void AfterPreviousKernel(const Params params) {
  cuda::ptx::WaitForPreviousKernel();
  cuda::ptx::AllowNextKernel();
  kBody(params);
}

// Starting one costs about as much as running it, so each starts early, and at once waits.
template <auto kBody, class Params>
Status Launch(const Context& context, int64_t blocks, const Params& params) {
  constexpr int kThreads = 128;
  context.has_launched = true;
  return cuda::Launch<AfterPreviousKernel<kBody, Params>>(context, {blocks, kThreads}, params);
}

}  // namespace infiniops::flash_attn
