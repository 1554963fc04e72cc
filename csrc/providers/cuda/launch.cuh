// The one way to launch a kernel. Every kernel takes one struct of parameters.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>

#include "providers/cuda/provider.h"

namespace infiniops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xFFFFFFFF;
// What a block can have on sm_86 and sm_89, the least of any supported GPU.
constexpr int kPortableSharedBytes = 99 * 1024;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompilingWgmma = true;
#else
constexpr bool kCompilingWgmma = false;
#endif

// Shows the compiler that all lanes agree on a value, so that it can use uniform registers.
__device__ __forceinline__ int Uniform(int value) { return __shfl_sync(kFullWarp, value, 0); }

__device__ __forceinline__ int WarpIndex() { return Uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ float WarpSum(float value) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(kFullWarp, value, step);
  return value;
}

// The sum over this lane and those below it.
template <class Int>
__device__ __forceinline__ Int WarpPrefixSum(Int value) {
#pragma unroll
  for (int gap = 1; gap < kWarpSize; gap *= 2) {
    const Int below = __shfl_up_sync(kFullWarp, value, gap);
    if (threadIdx.x % kWarpSize >= gap) value += below;
  }
  return value;
}

inline Status Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Or the next call would report it again.
  return Internal("CUDA failed while ", doing, ": ", cudaGetErrorString(error));
}

inline Status ExpectWorkspace(const Context& context, int64_t bytes) {
  const Tensor& workspace = context.workspace;
  const int64_t given = workspace.present ? workspace.shape.count() * SizeOf(workspace.dtype) : 0;
  if (given >= bytes) return {};
  return InvalidArgument("the workspace must have ", bytes, " bytes, got ", given);
}

struct LaunchShape {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;  // Dynamic. One kernel always asks for the same amount.
  unsigned blocks_y = 1;
  // The kernel may start before the one before it ends, and calls WaitForPreviousKernel first.
  bool dependent = false;
};

template <auto kKernel>
Status AllowSharedBytes(const Device& device, int bytes) {
  static std::atomic<uint64_t> devices_done{0};
  const uint64_t bit = device.ordinal < 64 ? uint64_t{1} << device.ordinal : 0;
  if (devices_done.load() & bit) return {};
  INFINIOPS_TRY(
      Check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
            "reserving shared memory"));
  devices_done.fetch_or(bit);
  return {};
}

template <auto kKernel, class Params>
Status Launch(const Context& context, const LaunchShape& shape, const Params& params) {
  if (shape.blocks > INT_MAX) {
    return InvalidArgument("the call needs ", shape.blocks, " blocks, and a grid has ", INT_MAX);
  }
  if (context.rehearsal) {
    context.rehearsal->push_back(shape.shared_bytes);
    return {};
  }
  if (shape.shared_bytes > 0)
    INFINIOPS_TRY(AllowSharedBytes<kKernel>(context.device, shape.shared_bytes));

  cudaLaunchAttribute early_start = {};
  early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early_start.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks), shape.blocks_y);
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream;
  config.attrs = &early_start;
  config.numAttrs = shape.dependent && context.device.dependent_launch;
  return Check(cudaLaunchKernelEx(&config, kKernel, params), "launching a kernel");
}

}  // namespace infiniops::cuda
