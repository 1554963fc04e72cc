// A long row is split over several blocks. A second kernel picks the best of their candidates.
#include <cfloat>

#include "common/float_order.h"
#include "providers/cuda/elements.cuh"
#include "providers/cuda/plans.h"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda {
namespace {

constexpr int kMaxThreads = 256;

// Where the results go, and the candidates of a split row.
struct ArgmaxOutputs {
  Rows<char> indices;
  bool is_int64;
  Rows<float> logprobs;         // Its data is null if they were not asked for.
  ArgmaxCandidate* candidates;  // [rows, splits]
  int splits;

  __device__ void Store(int64_t row, const ArgmaxCandidate& best) const {
    if (is_int64) {
      *reinterpret_cast<int64_t*>(indices[row]) = best.index;
    } else {
      *reinterpret_cast<int32_t*>(indices[row]) = static_cast<int32_t>(best.index);
    }
    if (logprobs.data) *logprobs[row] = isfinite(ValueOfRank(best.rank)) ? -logf(best.mass) : NAN;
  }
};

// The parameters of SearchKernel.
template <class T>
struct SearchParams {
  Rows<const T> input;
  int64_t length;
  ArgmaxOutputs outputs;
};

// A candidate that ranks as -inf, and loses a tie to every real element.
__device__ __forceinline__ ArgmaxCandidate Worst() { return {INT64_MAX, ArgmaxRank(-INFINITY), 0}; }

// exp(value - largest), where both may be -inf.
__device__ __forceinline__ float Weight(float value, float largest) {
  return ptx::Exp2((value - fmaxf(largest, -FLT_MAX)) * kLog2E);
}

__device__ __forceinline__ ArgmaxCandidate Better(ArgmaxCandidate a, ArgmaxCandidate b) {
  const bool second = b.rank > a.rank || (b.rank == a.rank && b.index < a.index);
  ArgmaxCandidate best = second ? b : a;
  const ArgmaxCandidate other = second ? a : b;
  best.mass += other.mass * Weight(ValueOfRank(other.rank), ValueOfRank(best.rank));
  return best;
}

__device__ __forceinline__ ArgmaxCandidate WarpBest(ArgmaxCandidate best) {
#pragma unroll
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    best = Better(best, {__shfl_xor_sync(kFullWarp, best.index, step),
                         __shfl_xor_sync(kFullWarp, best.rank, step),
                         __shfl_xor_sync(kFullWarp, best.mass, step)});
  }
  return best;
}

// The best of a packet that starts at `index`.
template <bool kWithLogprobs, class T, int kWidth>
__device__ __forceinline__ ArgmaxCandidate BestOf(const Packet<T, kWidth>& packet, int64_t index) {
  int first = 0, top = ArgmaxRank(packet[0]);
#pragma unroll
  for (int i = 1; i < kWidth; ++i) {
    if (const int rank = ArgmaxRank(packet[i]); rank > top) top = rank, first = i;
  }
  float mass = 0;
#pragma unroll
  for (int i = 0; kWithLogprobs && i < kWidth; ++i) mass += Weight(packet[i], ValueOfRank(top));
  return {index + first, top, mass};
}

template <class T, int kWidth, bool kWithLogprobs>
__global__ void __launch_bounds__(kMaxThreads)
    SearchKernel(const __grid_constant__ SearchParams<T> params) {
  __shared__ ArgmaxCandidate warp_bests[kMaxThreads / kWarpSize];
  BeginKernel();
  const int64_t row = blockIdx.x;
  const T* values = params.input[row];

  // A row of odd length starts anywhere. The values before its first aligned packet and after its
  // last are loaded one by one.
  const int64_t misalignment = reinterpret_cast<uintptr_t>(values) / sizeof(T) % kWidth;
  const int64_t lead = min((kWidth - misalignment) % kWidth, params.length);
  const int64_t packets = (params.length - lead) / kWidth, rest = lead + packets * kWidth;
  const int64_t thread = blockIdx.y * blockDim.x + threadIdx.x;

  ArgmaxCandidate best = Worst();
  const auto offer = [&](const auto& packet, int64_t index) {
    best = Better(best, BestOf<kWithLogprobs>(packet, index));
  };
  if (thread < lead) offer(Packet<T, 1>::Load(values, thread), thread);
#pragma unroll 4
  for (int64_t index = thread; index < packets; index += gridDim.y * blockDim.x) {
    offer(Packet<T, kWidth>::Load(values + lead, index), lead + index * kWidth);
  }
  if (rest + thread < params.length)
    offer(Packet<T, 1>::Load(values, rest + thread), rest + thread);

  best = WarpBest(best);
  if (threadIdx.x % kWarpSize == 0) warp_bests[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  best = WarpBest(threadIdx.x < blockDim.x / kWarpSize ? warp_bests[threadIdx.x] : Worst());
  if (threadIdx.x > 0) return;
  if (params.outputs.splits == 1) {
    params.outputs.Store(row, best);
  } else {
    params.outputs.candidates[row * params.outputs.splits + blockIdx.y] = best;
  }
}

__global__ void __launch_bounds__(kWarpSize)
    PickKernel(const __grid_constant__ ArgmaxOutputs outputs) {
  BeginKernel();
  ArgmaxCandidate best = Worst();
  for (int split = threadIdx.x; split < outputs.splits; split += kWarpSize) {
    best = Better(best, outputs.candidates[blockIdx.x * outputs.splits + split]);
  }
  best = WarpBest(best);
  if (threadIdx.x == 0) outputs.Store(blockIdx.x, best);
}

}  // namespace

Status Run(const Argmax& op, const Context& context) {
  const int64_t rows = op.out.shape.count(), length = op.input.shape[-1];
  INFINIOPS_TRY(ExpectWorkspace(context, ArgmaxWorkspaceBytes(rows, length)));
  const ArgmaxOutputs outputs{op.out.rows<char>(0), op.out.dtype == DType::kInt64,
                              op.logprobs.rows<float>(0), context.workspace.as<ArgmaxCandidate>(),
                              ArgmaxSplits(rows, length)};
  INFINIOPS_TRY(DispatchFloat(op.input.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    constexpr int kWidth = kPacketBytes / sizeof(T);
    LaunchShape shape{
        rows, dim3(std::min<int64_t>(RoundUp(CeilDiv(length, kWidth), kWarpSize), kMaxThreads))};
    shape.blocks_y = outputs.splits;
    const SearchParams<T> params{op.input.rows<const T>(), length, outputs};
    return op.logprobs.present ? Launch<SearchKernel<T, kWidth, true>>(context, shape, params)
                               : Launch<SearchKernel<T, kWidth, false>>(context, shape, params);
  }));
  if (outputs.splits == 1) return {};
  return Launch<PickKernel>(context, {rows, dim3(kWarpSize)}, outputs);
}

}  // namespace infiniops::cuda
