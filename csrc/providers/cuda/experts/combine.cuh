// Adds up each token's results, times their weights, in the order of its slots.
#pragma once

#include "providers/cuda/experts/routing.cuh"

namespace infiniops::cuda::experts {

// The parameters of CombineKernel.
struct CombineParams {
  Matrix<const uint4> results;
  const int32_t* slot_rows;
  Matrix<const float> weights;
  Matrix<uint4> out;
  bool out_is_float32;
  int topk, packets;
  Divisor token_blocks;
  LayerIndex layer;
  EarlyReads early;  // Of all but the results.
};

constexpr int kCombineThreads = 128;

template <class T>
__global__ void __launch_bounds__(kCombineThreads)
    CombineKernel(const __grid_constant__ CombineParams params) {
  using Values = Packet<T, gemm::kPacketK>;
  constexpr int kBatch = 8;  // Slots whose loads are in flight together.
  params.early.Begin();
  const int token = params.token_blocks.Quotient(blockIdx.x);
  const int packet = params.token_blocks.Remainder(blockIdx.x) * kCombineThreads + threadIdx.x;
  if (packet >= params.packets) return;
  bool is_bad = params.layer.Read() == LayerIndex::kBad;
  float sums[gemm::kPacketK] = {};
#pragma unroll 1
  for (int first = 0; first < params.topk && !is_bad; first += kBatch) {
    int rows[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = min(first + i, params.topk - 1);
      rows[i] = slot == first + i ? ptx::LoadFromL2(params.slot_rows + token * params.topk + slot)
                                  : kUnused;
      weights[i] = ptx::LoadFromL2(params.weights[token] + slot);
    }
    ptx::WaitForPreviousKernel();
    uint4 results[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      results[i] = ptx::LoadStreaming(params.results[rows[i]] + packet, rows[i] >= 0);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto values = BitCast<Values>(results[i]);
      const float weight = rows[i] >= 0 ? weights[i] : 0;
      is_bad |= rows[i] == kBad;
#pragma unroll
      for (int j = 0; j < gemm::kPacketK; ++j) sums[j] = fmaf(weight, values[j], sums[j]);
    }
  }

  ptx::WaitForPreviousKernel();
  Values rounded;
#pragma unroll
  for (int j = 0; j < gemm::kPacketK; ++j) rounded.Set(j, sums[j] = is_bad ? NAN : sums[j]);
  if (params.out_is_float32) {
    float4* const out = reinterpret_cast<float4*>(params.out[token]) + 2 * packet;
    out[0] = {sums[0], sums[1], sums[2], sums[3]}, out[1] = {sums[4], sums[5], sums[6], sums[7]};
  } else {
    params.out[token][packet] = BitCast<uint4>(rounded);
  }
}

inline Status Combine(const FusedExperts& op, const Routing& routing, EarlyReads early,
                      const Context& context) {
  const CombineParams params{{routing.sorted.data, routing.sorted.stride},
                             routing.slot_rows,
                             Matrix<const float>::Of(op.topk_weights),
                             Matrix<uint4>::Of(op.out),
                             op.out.dtype == DType::kFloat32,
                             routing.topk.value,
                             routing.packets,
                             Divisor::Of(CeilDiv(routing.packets, kCombineThreads)),
                             routing.layer,
                             early};
  LaunchShape shape{op.tokens() * params.token_blocks.value, dim3(kCombineThreads)};
  if (AreFew(op.tokens(), op.topk())) shape.carveout = kLargestCarveout;  // That of the products.
  return DispatchHalf(op.hidden_states.dtype, [&](auto type) {
    return Launch<CombineKernel<typename decltype(type)::type>>(context, shape, params);
  });
}

}  // namespace infiniops::cuda::experts
