// Rounds activations to fp8, with a scale for each row, and in the order of the packed weights.
// A block takes a row, and may first apply a folded norm.
#pragma once

#include <cuda_fp8.h>

#include "providers/cuda/gemm/folded_norm.cuh"

namespace infiniops::cuda::gemm::quantized {

// The sum of all threads' values. `warp_sums` is shared memory that no thread still reads.
__device__ __forceinline__ float BlockSum(float value, float* warp_sums) {
  const int lane = threadIdx.x % kWarpSize;
  value = WarpSum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpSum(lane * kWarpSize < blockDim.x ? warp_sums[lane] : 0);
}

constexpr int kRoundMaxThreads = 512;
constexpr int kSpanK = 2 * kPacketK;  // The values that become one packet.

// The parameters of RoundRowsKernel.
template <class T>
struct RoundRowsParams {
  Matrix<const uint4> activations;
  FoldedNorm<T> norm;
  int spans;
  uint4* rounded;
  float* scales;
  EarlyReads early;  // Of the norm's weight.
};

template <class T>
struct Span {
  using Pair = typename FoldedNorm<T>::Pair;

  uint4 packets[2];

  static __device__ __forceinline__ Span Load(const uint4* row, int span, bool wanted,
                                              uint4 otherwise = {}) {
    if (!wanted || !row) return {{otherwise, otherwise}};
    return {{row[2 * span], row[2 * span + 1]}};
  }

  __device__ __forceinline__ void Store(uint4* row, int span) const {
    row[2 * span] = packets[0], row[2 * span + 1] = packets[1];
  }

  // Magnitudes are ordered as their bits are, with NaN above all.
  __device__ __forceinline__ uint32_t Largest(uint32_t largest) const {
#pragma unroll
    for (const uint4& packet : packets) {
      for (const uint32_t word : {packet.x, packet.y, packet.z, packet.w}) {
        largest = __vmaxu2(largest, word & 0x7FFF7FFF);
      }
    }
    return largest;
  }

  __device__ __forceinline__ uint4 Rounded(float scale, float reciprocal) const {
    // One step of Newton's method makes it the rounded quotient, so that ties fall as they should.
    const auto divided = [&](float value) {
      const float quotient = value * reciprocal;
      return fmaf(fmaf(-quotient, scale, value), reciprocal, quotient);
    };
    const auto pair = [&](uint32_t word) -> uint32_t {
      const float2 values = UnpackPair<T>(word);
      return __nv_cvt_float2_to_fp8x2({divided(values.x), divided(values.y)}, __NV_SATFINITE,
                                      __NV_E4M3);
    };
    const auto word = [&](uint32_t low, uint32_t high) { return pair(low) | pair(high) << 16; };
    const uint4 &low = packets[0], &high = packets[1];
    return {word(low.x, high.x), word(low.y, high.y), word(low.z, high.z), word(low.w, high.w)};
  }
};

// This thread's span of the block's normed row. The row has no more spans than there are threads.
template <class T>
__device__ __forceinline__ Span<T> NormedSpan(const FoldedNorm<T>& norm, bool has_span) {
  __shared__ float warp_sums[kWarpSize];
  const int row = blockIdx.x, own = threadIdx.x;
  const auto factors = Span<T>::Load(norm.weight, own, has_span, norm.Ones());
  ptx::WaitForPreviousKernel();
  auto span = Span<T>::Load(norm.input[row], own, has_span);
  const auto old = Span<T>::Load(norm.residual[row], own, has_span);
  for (int i = 0; i < 2; ++i) span.packets[i] = norm.Add(span.packets[i], old.packets[i]);
  if (has_span && norm.sum.data) span.Store(norm.sum[row], own);
  const float squares = norm.Squares(span.packets[0]) + norm.Squares(span.packets[1]);
  const float scale = norm.Scale(BlockSum(squares, warp_sums), norm.epsilon);
  if (!has_span) return {};
  for (int i = 0; i < 2; ++i) {
    span.packets[i] = norm.Scaled(span.packets[i], scale, factors.packets[i], norm.weight_offset);
  }
  if (norm.out.data) span.Store(norm.out[row], own);
  return span;
}

template <class T, bool kHasNorm>
__global__ void __launch_bounds__(kRoundMaxThreads, 2)
    RoundRowsKernel(const __grid_constant__ RoundRowsParams<T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr float kLargestFloat8 = 448, kLeastScale = 0x1p-100f;
  constexpr int kHeld = kHasNorm ? 1 : 2;  // Later spans are read twice.
  __shared__ uint32_t warp_largest[kWarpSize];
  params.early.Begin();
  const uint4* const row = params.activations[blockIdx.x];
  const auto index = [](int i) -> int { return threadIdx.x + i * blockDim.x; };
  Span<T> held[kHeld];
  if constexpr (kHasNorm) {
    held[0] = NormedSpan(params.norm, index(0) < params.spans);
  } else {
    ptx::WaitForPreviousKernel();
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = Span<T>::Load(row, index(i), index(i) < params.spans);
  }
  const auto for_spans = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (index(i) < params.spans) visit(held[i], index(i));
    }
#pragma unroll 1
    for (int span = index(kHeld); !kHasNorm && span < params.spans; span += blockDim.x) {
      visit(Span<T>::Load(row, span, true), span);
    }
  };

  uint32_t largest = 0;
  for_spans([&](const Span<T>& span, int) { largest = span.Largest(largest); });
  largest = __reduce_max_sync(kFullWarp, max(largest >> 16, largest & 0xFFFF));
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) warp_largest[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kFullWarp, lane * kWarpSize < blockDim.x ? warp_largest[lane] : 0);

  float scale = UnpackPair<T>(largest).x / kLargestFloat8;
  if (scale < kLeastScale) scale = kLeastScale;
  if (threadIdx.x == 0) params.scales[blockIdx.x] = scale;
  const float reciprocal = 1 / scale;
  uint4* const rounded = params.rounded + int64_t{blockIdx.x} * params.spans;
  for_spans([&](const Span<T>& span, int at) { rounded[at] = span.Rounded(scale, reciprocal); });
#endif
}

template <class T>
Status RoundRows(const QuantizedGemmFold& fold, const Tensor& rounded, float* scales,
                 const Context& context) {
  const QuantizedGemm& op = fold.gemm;
  RoundRowsParams<T> params{Matrix<const uint4>::Of(op.a),
                            FoldedNorm<T>::Of(fold.norm),
                            static_cast<int>(op.size_k() / kSpanK),
                            rounded.as<uint4>(),
                            scales,
                            EarlyReads::Of(context, fold.norm ? fold.norm->weight : Tensor{})};
  if (fold.norm_is_private) params.norm.out = {};
  const int threads = RoundUp(CeilDiv(params.spans, fold.norm ? 1 : 2), kWarpSize);
  const LaunchShape shape{op.rows(), dim3(std::min(threads, kRoundMaxThreads))};
  return fold.norm ? Launch<RoundRowsKernel<T, true>>(context, shape, params)
                   : Launch<RoundRowsKernel<T, false>>(context, shape, params);
}

}  // namespace infiniops::cuda::gemm::quantized
