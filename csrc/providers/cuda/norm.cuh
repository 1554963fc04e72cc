// The kernel of both norms. A block takes a row, or a warp does if the row is short.
#pragma once

#include <algorithm>

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::norm {

constexpr int kMaxThreads = 512;
constexpr int kShortRowsPerBlock = 8;

template <class T, class W>
struct NormParams {
  Rows<T> out;
  Rows<const T> input;
  Rows<const T> residual;  // Unused by the plain norm, as is `sum`.
  Rows<T> sum;
  const W* weight;  // May be null.
  int64_t rows, width;
  float epsilon;
  EarlyReads early;  // Of the weight.
};

// The float32 weights of one whole packet of 16-bit input. They take two loads.
struct WideWeights {
  static constexpr int kPartWidth = kPacketBytes / sizeof(float);
  using Part = Packet<float, kPartWidth>;

  Part parts[2];

  static __device__ __forceinline__ WideWeights Load(const float* base, int64_t index) {
    return {{Part::Load(base, 2 * index), Part::Load(base, 2 * index + 1)}};
  }

  __device__ __forceinline__ float operator[](int i) const {
    return parts[i / kPartWidth][i % kPartWidth];
  }
  __device__ __forceinline__ void Set(int i, float value) {
    parts[i / kPartWidth].Set(i % kPartWidth, value);
  }
};

// Over threadIdx.x. A block with rows longer than a warp has only one row.
__device__ __forceinline__ float RowSum(float value) {
  __shared__ float warp_sums[kMaxThreads / kWarpSize];
  value = WarpSum(value);
  if (blockDim.x == kWarpSize) return value;
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpSum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0.0f);
}

template <class T, class W, int kWidth, bool kAddsResidual>
__global__ void __launch_bounds__(kMaxThreads)
    NormKernel(const __grid_constant__ NormParams<T, W> params) {
  using Values = Packet<T, kWidth>;
  using Weight =
      std::conditional_t<(sizeof(W) * kWidth > kPacketBytes), WideWeights, Packet<W, kWidth>>;
  params.early.Begin();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= params.rows) return;
  const T* input = params.input[row];
  const T* residual = kAddsResidual ? params.residual[row] : nullptr;
  T* sum = kAddsResidual ? params.sum[row] : nullptr;
  T* out = params.out[row];
  const int64_t packets = params.width / kWidth;

  float squares = 0;
  const auto gather = [&](int64_t index) {
    Values values = Values::Load(input, index);
    if constexpr (kAddsResidual) {
      const Values old = Values::Load(residual, index);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values.Set(i, values[i] + old[i]);
      values.Store(sum, index);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) squares += values[i] * values[i];
    return values;
  };
  const auto load_weight = [&](int64_t index) {
    if (params.weight) return Weight::Load(params.weight, index);
    Weight ones;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) ones.Set(i, 1.0f);
    return ones;
  };

  // A thread's first packet stays in registers, so a row of up to 8 KB takes one trip to memory.
  const bool has_first = threadIdx.x < packets;
  Values first = {};
  Weight first_weight = {};
  if (has_first) first_weight = load_weight(threadIdx.x);
  ptx::WaitForPreviousKernel();
  if (has_first) first = gather(threadIdx.x);
  for (int64_t index = threadIdx.x + blockDim.x; index < packets; index += blockDim.x)
    gather(index);

  const float scale = rsqrtf(RowSum(squares) / static_cast<float>(params.width) + params.epsilon);
  const auto scatter = [&](int64_t index, Values values, const Weight& weight) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values.Set(i, values[i] * scale * weight[i]);
    values.Store(out, index);
  };
  if (has_first) scatter(threadIdx.x, first, first_weight);
  for (int64_t index = threadIdx.x + blockDim.x; index < packets; index += blockDim.x) {
    scatter(index, Values::Load(kAddsResidual ? sum : input, index), load_weight(index));
  }
}

template <bool kAddsResidual>
Status Normalize(const Tensor& out, const Tensor& input, const Tensor& residual, const Tensor& sum,
                 const Tensor& weight, float epsilon, const Context& context) {
  const auto launch = [&](auto type, auto weight_type, auto width) {
    using T = typename decltype(type)::type;
    using W = typename decltype(weight_type)::type;
    const NormParams<T, W> params{out.rows<T>(),
                                  input.rows<const T>(),
                                  residual.rows<const T>(),
                                  sum.rows<T>(),
                                  weight.as<const W>(),
                                  out.shape.DropLast().count(),
                                  out.shape[-1],
                                  epsilon,
                                  EarlyReads::Of(context, weight)};
    const unsigned threads =
        std::min<int64_t>(RoundUp(params.width / width, kWarpSize), kMaxThreads);
    const unsigned rows_per_block = threads == kWarpSize ? kShortRowsPerBlock : 1;
    return Launch<NormKernel<T, W, decltype(width)::value, kAddsResidual>>(
        context, {CeilDiv(params.rows, rows_per_block), dim3(threads, rows_per_block)}, params);
  };
  const bool wide = FitWholePackets(out, input, residual, sum, weight);
  return DispatchPackets(out.dtype, wide, [&](auto type, auto width) {
    return HasWiderWeight(weight, input) ? launch(type, Type<float>{}, width)
                                         : launch(type, type, width);
  });
}

}  // namespace infiniops::cuda::norm
