// A long row is cut into splits, a block each. A second kernel picks the best of their candidates.
#include "common/float_order.h"
#include "providers/cuda/elements.cuh"
#include "providers/cuda/plans.h"
#include "providers/cuda/ptx/dependent_launch.cuh"

namespace infiniops::cuda {
namespace {

constexpr int kMaxThreads = 256;

struct Outputs {
  Rows<char> indices;
  bool is_int64;
  ArgmaxCandidate* candidates;  // [rows, splits]
  int splits;

  __device__ void Store(int64_t row, int64_t index) const {
    if (is_int64) {
      *reinterpret_cast<int64_t*>(indices[row]) = index;
    } else {
      *reinterpret_cast<int32_t*>(indices[row]) = static_cast<int32_t>(index);
    }
  }
};

template <class T>
struct SearchParams {
  Rows<const T> input;
  int64_t length;
  Outputs outputs;
};

__device__ __forceinline__ ArgmaxCandidate Worst() { return {INT64_MAX, INT32_MIN}; }

__device__ __forceinline__ ArgmaxCandidate Better(ArgmaxCandidate a, ArgmaxCandidate b) {
  return b.rank > a.rank || (b.rank == a.rank && b.index < a.index) ? b : a;
}

__device__ __forceinline__ ArgmaxCandidate WarpBest(ArgmaxCandidate best) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    best = Better(best, {__shfl_xor_sync(kFullWarp, best.index, step),
                         __shfl_xor_sync(kFullWarp, best.rank, step)});
  }
  return best;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kMaxThreads)
    SearchKernel(const __grid_constant__ SearchParams<T> params) {
  __shared__ ArgmaxCandidate warp_bests[kMaxThreads / kWarpSize];
  ptx::AllowNextKernel();
  const int64_t row = blockIdx.x;
  const T* values = params.input[row];

  // A row of odd length starts anywhere. Single values lead up to its first packet, and end it.
  const int64_t misalignment = reinterpret_cast<uintptr_t>(values) / sizeof(T) % kWidth;
  const int64_t lead = min((kWidth - misalignment) % kWidth, params.length);
  const int64_t packets = (params.length - lead) / kWidth, rest = lead + packets * kWidth;
  const int64_t thread = blockIdx.y * blockDim.x + threadIdx.x;

  ArgmaxCandidate best = Worst();
  const auto offer = [&](int64_t index, float value) {  // In rising order of index.
    if (const int32_t rank = ArgmaxRank(value); rank > best.rank) best = {index, rank};
  };
  if (thread < lead) offer(thread, static_cast<float>(values[thread]));
#pragma unroll 2
  for (int64_t index = thread; index < packets; index += gridDim.y * blockDim.x) {
    const auto packet = Packet<T, kWidth>::Load(values + lead, index);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) offer(lead + index * kWidth + i, packet[i]);
  }
  if (rest + thread < params.length)
    offer(rest + thread, static_cast<float>(values[rest + thread]));

  best = WarpBest(best);
  if (threadIdx.x % kWarpSize == 0) warp_bests[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp)
    best = Better(best, warp_bests[warp]);
  if (params.outputs.splits == 1) {
    params.outputs.Store(row, best.index);
  } else {
    params.outputs.candidates[row * params.outputs.splits + blockIdx.y] = best;
  }
}

__global__ void __launch_bounds__(kWarpSize) PickKernel(const __grid_constant__ Outputs outputs) {
  ptx::WaitForPreviousKernel();
  ArgmaxCandidate best = Worst();
  for (int split = threadIdx.x; split < outputs.splits; split += kWarpSize) {
    best = Better(best, outputs.candidates[blockIdx.x * outputs.splits + split]);
  }
  best = WarpBest(best);
  if (threadIdx.x == 0) outputs.Store(blockIdx.x, best.index);
}

}  // namespace

Status Run(const Argmax& op, const Context& context) {
  const int64_t rows = op.out.shape.count(), length = op.input.shape[-1];
  INFINIOPS_TRY(ExpectWorkspace(context, ArgmaxWorkspaceBytes(rows, length)));
  const Outputs outputs{op.out.rows<char>(0), op.out.dtype == DType::kInt64,
                        context.workspace.as<ArgmaxCandidate>(), ArgmaxSplits(rows, length)};
  INFINIOPS_TRY(DispatchFloat(op.input.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    constexpr int kWidth = kPacketBytes / sizeof(T);
    LaunchShape shape{
        rows, dim3(std::min<int64_t>(RoundUp(CeilDiv(length, kWidth), kWarpSize), kMaxThreads))};
    shape.blocks_y = outputs.splits;
    return Launch<SearchKernel<T, kWidth>>(
        context, shape, SearchParams<T>{op.input.rows<const T>(), length, outputs});
  }));
  if (outputs.splits == 1) return {};
  LaunchShape shape{rows, dim3(kWarpSize)};
  shape.dependent = true;
  return Launch<PickKernel>(context, shape, outputs);
}

}  // namespace infiniops::cuda
