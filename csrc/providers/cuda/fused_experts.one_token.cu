// fused_experts for one token, as two kernels of many small blocks. Nothing has to be sorted, so
// each block finds its experts for itself. experts/octet_dot.cuh has the terms.
//
//   GateKernel   A block has an octet of one slot's gates, and that of their `up` rows.
//   DownKernel   A block has the same octet of every slot, and so ends with the weighted sum.
#include "providers/cuda/experts/octet_dot.cuh"
#include "providers/cuda/experts/one_token.cuh"
#include "providers/cuda/gate.cuh"
#include "providers/cuda/ptx/l2_load.cuh"

namespace infiniops::cuda::experts {
namespace {

constexpr int kMaxWarps = kMostSlotsOfOneToken;

// The parameters of both kernels.
struct OneTokenParams {
  ExpertWeights weights;
  Divisor parts;  // The warps that split K for one octet.
  int part_k;
  FoldedRouter folded;
  const int32_t* ids;
  const float* slot_weights;
  int topk, experts;
  LayerIndex layer;
  const uint4* states;
  Matrix<uint4> gated;
  Divisor gate_octets;  // Of one slot.
  Activation activation;
  void* out;
  bool out_is_float32;
  EarlyReads early;  // Of DownKernel's weights.
};

template <class Dot>
struct BlockMemory {
  uint32_t sink[kMaxWarps * kWarpSize];
  float sums[kMaxWarps][kOctetRows];
  int ids[kMaxWarps];

  // This warp's part of an octet's product.
  __device__ __forceinline__ void Multiply(const OneTokenParams& params, int layer, int expert,
                                           int octet, const uint4* x) {
    const int warp = WarpIndex(), first_k = params.parts.Remainder(warp) * params.part_k;
    Dot dot(params.weights, layer, expert, octet);
    MultiplyRange(dot, x, first_k, min(first_k + params.part_k, params.weights.size_k),
                  ptx::SharedAddress(sink + threadIdx.x));
    dot.StoreSums(sums[warp]);
  }

  // For the first eight threads, which have a row each.
  __device__ __forceinline__ float Total(const OneTokenParams& params, int which_octet) const {
    float total = 0;
#pragma unroll 1
    for (int part = 0; part < params.parts.value; ++part) {
      total += sums[which_octet * params.parts.value + part][threadIdx.x];
    }
    return total;
  }
};

// For one warp: finds the ids up to that of `slot`. The first block finds them all, and stores the
// results of a folded router.
__device__ __forceinline__ void FindIds(const OneTokenParams& params, int slot, int* ids) {
  const FoldedRouter& folded = params.folded;
  if (!folded.logits.data) {
    if (threadIdx.x == 0) ids[slot] = params.ids[slot];
    return;
  }
  const bool stores = blockIdx.x == 0;
  Router router = folded.router;
  if (!stores) router.topk = slot + 1;
  router.Route(folded.logits.data, stores ? folded.weights.data : nullptr, [&](int own, int id) {
    ids[own] = id;
    if (stores) folded.ids.data[own] = id;
  });
  if (stores) __threadfence();
}

// It lets DownKernel start only when the ids are in the L2, so that kernel can read them early.
template <class Dot>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, Dot::kBlocks)
    GateKernel(const __grid_constant__ OneTokenParams params) {
  using T = typename Dot::T;
  __shared__ BlockMemory<Dot> memory;
  const int slot = params.gate_octets.Quotient(blockIdx.x);
  const int octet = params.gate_octets.Remainder(blockIdx.x);
  ptx::WaitForPreviousKernel();
  if (blockIdx.x > 0) ptx::AllowNextKernel();
  const int layer = params.layer.Read();
  if (WarpIndex() == 0) FindIds(params, slot, memory.ids);
  __syncthreads();
  ptx::AllowNextKernel();
  const int expert = memory.ids[slot];
  if (layer == LayerIndex::kBad || !InRange(expert, params.experts)) return;
  const int is_up = params.parts.Quotient(WarpIndex());
  memory.Multiply(params, layer, expert, octet + is_up * params.gate_octets.value, params.states);
  __syncthreads();
  if (threadIdx.x >= kOctetRows) return;
  const float gate = Rounded<T>(memory.Total(params, 0)), up = Rounded<T>(memory.Total(params, 1));
  reinterpret_cast<T*>(params.gated[slot] + octet)[threadIdx.x] =
      Gated<T>(params.activation, gate, up);
}

template <class Dot>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, Dot::kBlocks)
    DownKernel(const __grid_constant__ OneTokenParams params) {
  using T = typename Dot::T;
  __shared__ BlockMemory<Dot> memory;
  __shared__ float slot_weights[kMaxWarps];
  params.early.Begin();
  const int layer = params.layer.Read();
  if (threadIdx.x < params.topk)
    memory.ids[threadIdx.x] = ptx::LoadFromL2(params.ids + threadIdx.x);
  __syncthreads();
  const auto is_real = [&](int slot) {
    return layer != LayerIndex::kBad && InRange(memory.ids[slot], params.experts);
  };
  if (const int slot = params.parts.Quotient(WarpIndex()); is_real(slot)) {
    memory.Multiply(params, layer, memory.ids[slot], blockIdx.x, params.gated[slot]);
  }
  ptx::WaitForPreviousKernel();
  if (threadIdx.x < params.topk) slot_weights[threadIdx.x] = params.slot_weights[threadIdx.x];
  __syncthreads();
  if (threadIdx.x >= kOctetRows) return;
  float sum = layer == LayerIndex::kBad ? NAN : 0;
#pragma unroll 1
  for (int slot = 0; slot < params.topk; ++slot) {
    if (memory.ids[slot] == FusedExperts::kNoExpert) continue;
    sum = is_real(slot) ? fmaf(slot_weights[slot], memory.Total(params, slot), sum) : NAN;
  }
  const int column = blockIdx.x * kOctetRows + threadIdx.x;
  if (params.out_is_float32) {
    static_cast<float*>(params.out)[column] = sum;
  } else {
    static_cast<T*>(params.out)[column] = sum;
  }
}

template <bool kIsGate>
Status LaunchOn(const ExpertMatrices& matrices, DType dtype, OneTokenParams params, int64_t blocks,
                const Context& context) {
  const auto launch = [&](auto type) {
    using Dot = typename decltype(type)::type;
    const int octets = kIsGate ? 2 : params.topk, size_k = matrices.size_k();
    params.weights = ExpertWeights::Of(matrices);
    params.parts = Divisor::Of(std::min(CeilDiv(size_k, kBatchK<Dot>), kMaxWarps / octets));
    params.part_k = RoundUp(CeilDiv(size_k, params.parts.value), Dot::kStepK);
    constexpr bool kIsInt4 = std::is_same_v<Dot, QuantizedDot<typename Dot::T, false>>;
    LaunchShape shape{blocks, dim3(octets * params.parts.value * kWarpSize)};
    // Only int4 has so few bytes in flight that it can do without the large L1.
    shape.carveout = kIsInt4 ? CarveoutOfNeighbours(context) : kCarveoutForL1;
    return Launch<kIsGate ? GateKernel<Dot> : DownKernel<Dot>>(context, shape, params);
  };
  return DispatchHalf(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    if (!matrices.is_quantized()) return launch(Type<DenseDot<T>>{});
    return matrices.QuantizedProduct({}, {}).is_fp8() ? launch(Type<QuantizedDot<T, true>>{})
                                                      : launch(Type<QuantizedDot<T, false>>{});
  });
}

}  // namespace

Status RunOneToken(const FusedExperts& op, const FoldedRouter& router, const Tensor& gated,
                   const Context& context) {
  OneTokenParams params = {};
  params.folded = router;
  params.ids = op.topk_ids.as<const int32_t>();
  params.slot_weights = op.topk_weights.as<const float>();
  params.topk = op.topk(), params.experts = op.experts();
  params.layer = LayerOf(op.layer, op.w1.values);
  params.states = op.hidden_states.as<const uint4>();
  params.gated = Matrix<uint4>::Of(gated);
  params.gate_octets = Divisor::Of(op.width() / kOctetRows);
  params.activation = op.activation();
  params.out = op.out.data, params.out_is_float32 = op.out.dtype == DType::kFloat32;
  const DType dtype = op.hidden_states.dtype;
  INFINIOPS_TRY(
      LaunchOn<true>(op.w1, dtype, params, op.topk() * params.gate_octets.value, context));
  params.early = EarlyReads::Of(context, op.w2.values, op.w2.scales, op.layer);
  return LaunchOn<false>(op.w2, dtype, params, op.hidden() / kOctetRows, context);
}

}  // namespace infiniops::cuda::experts
