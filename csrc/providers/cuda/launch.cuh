// The one way to launch a kernel. Every kernel takes one struct of parameters.
//
// From sm_90 on, every kernel of a custom call but the first uses programmatic dependent launch
// (PDL), so it may start while earlier ones still run. Every kernel therefore begins with
// BeginKernel or EarlyReads::Begin, and waits for the previous kernel:
//   - before it writes to global memory;
//   - before it reads anything that EarlyReads::Of has not cleared;
//   - before it ends, in at least one block, so that waiting for it is waiting for all before it.
// Do not use `__restrict__` or `__ldg`, which would let the compiler move a load above the wait.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <optional>
#include <utility>

#include "providers/cuda/provider.h"
#include "providers/cuda/ptx/dependent_launch.cuh"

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

// For a kernel that reads nothing before its wait.
__device__ __forceinline__ void BeginKernel() {
  ptx::AllowNextKernel();
  ptx::WaitForPreviousKernel();
}

// The permission for a kernel, and the later ones of its operator, to read some operands before
// they wait for the previous kernel. It goes in the parameters, as `early`. Prefetching the next
// kernel's weights to the L2 measured slower.
struct EarlyReads {
  bool allowed;  // Whether no earlier operator of the call writes any of them.

  template <class... Tensors>
  static EarlyReads Of(const Context& context, const Tensors&... tensors) {
    for (const Extent& read : {tensors.extent()...}) {
      for (const Extent& written : context.written) {
        if (read.Overlaps(written)) return {false};
      }
    }
    return {true};
  }

  __device__ __forceinline__ void Begin() const {
    if (!allowed) ptx::WaitForPreviousKernel();
    ptx::AllowNextKernel();
  }
};

template <class Params>
auto ReadsEarly(const Params& params, int) -> decltype(params.early.allowed) {
  return params.early.allowed;
}

template <class Params>
bool ReadsEarly(const Params&, ...) {
  return false;
}

// The grid, block and shared memory sizes of a launch.
struct LaunchShape {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;  // Dynamic. A kernel that has some has no static ones.
  unsigned blocks_y = 1;
  unsigned cluster_blocks = 1;  // More need sm_90.
  // The share of an SM's memory that is shared memory and not L1, in percent. Left to the driver,
  // it is what this kernel alone can use. Kernels with the same carveout can run on one SM sooner.
  std::optional<int> carveout;
  Extent read_once;  // The L2 gives these bytes up first, as far as the GPU's window reaches.
};

// A large L1 holds the loads in flight. Leaving the GEMV's carveout to the driver measured slower.
constexpr int kCarveoutForL1 = 14, kLargestCarveout = 100;

// For a small kernel at batch 1, to match the GEMVs or the streaming kernels around it.
inline int CarveoutOfNeighbours(const Context& context) {
  return context.streaming_launches ? kLargestCarveout : kCarveoutForL1;
}

// What the driver keeps of an SM's shared memory for each block.
constexpr int kReservedSharedBytes = 1024;

template <auto kKernel>
Status AllowSharedBytes(const Device& device) {
  static std::atomic<uint64_t> devices_done{0};
  const uint64_t bit = device.ordinal < 64 ? uint64_t{1} << device.ordinal : 0;
  if (devices_done.load() & bit) return {};
  const int bytes = device.shared_bytes_per_sm - kReservedSharedBytes;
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
  const bool dependent =
      std::exchange(context.has_launched, true) && context.device.dependent_launch;
  if (context.dry_run) {
    context.dry_run->push_back({shape.shared_bytes, dependent, ReadsEarly(params, 0)});
    return {};
  }
  if (shape.shared_bytes > 0) INFINIOPS_TRY(AllowSharedBytes<kKernel>(context.device));

  cudaLaunchAttribute attributes[4] = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks), shape.blocks_y);
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream;
  config.attrs = attributes;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (dependent) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (shape.cluster_blocks > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {shape.cluster_blocks, 1, 1};
  }
  if (shape.carveout) {
    add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = *shape.carveout;
  }
  if (const auto& [begin, end] = shape.read_once; begin < end) {
    add(cudaLaunchAttributeAccessPolicyWindow).accessPolicyWindow = {
        reinterpret_cast<void*>(begin), std::min<size_t>(end - begin, context.device.window_bytes),
        1, cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};
  }
  return Check(cudaLaunchKernelEx(&config, kKernel, params), "launching a kernel");
}

}  // namespace infiniops::cuda
