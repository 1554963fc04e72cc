// The kernel of both norms, and of their fold. A block takes a row, or a warp does if the row is
// short.
#pragma once

#include <algorithm>

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::norm {

constexpr int kMaxThreads = 512;
constexpr int kShortRowsPerBlock = 8;

// What a kernel does before it normalises.
enum class Prologue { kNone, kAdd, kNormalizeAndAdd };

// What a normalised row is multiplied by.
template <class W>
struct Scaling {
  const W* weight;  // May be null.
  float weight_offset, epsilon;

  template <class Op>
  static Scaling Of(const Op& op) {
    return {op.weight.template as<const W>(), op.weight_offset, op.epsilon};
  }
};

template <class T, class W>
struct NormParams {
  Rows<T> out;
  Rows<const T> input;
  Rows<const T> residual;  // Unused by the plain norm, as is `sum`.
  Rows<T> sum;
  int64_t rows, width;
  Scaling<W> scaling, branch_scaling;
  EarlyReads early;  // Of the weights.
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

// A packet, or `otherwise` if it is not `wanted`. It chooses between whole words: a choice between
// 16-bit values would give each a register.
template <class Values, class T>
__device__ __forceinline__ Values LoadOr(const Values& otherwise, const T* base, int64_t index,
                                         bool wanted) {
  if constexpr (sizeof(Values) == kPacketBytes) {
    uint4 words = BitCast<uint4>(otherwise);
    if (wanted) words = reinterpret_cast<const uint4*>(base)[index];
    return BitCast<Values>(words);
  } else {
    return wanted ? Values::Load(base, index) : otherwise;
  }
}

// Over threadIdx.x. A block with rows longer than a warp has only one row. Each `kUse` has shared
// memory of its own, so two sums need no barrier between them.
template <int kUse>
__device__ __forceinline__ float RowSum(float value) {
  __shared__ float warp_sums[kMaxThreads / kWarpSize];
  value = WarpSum(value);
  if (blockDim.x == kWarpSize) return value;
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpSum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0.0f);
}

// One thread's part of a norm. Its first packet stays in registers, so a row of up to 8 KB takes
// one trip to memory.
template <class T, class W, int kWidth>
struct ThreadNorm {
  using Values = Packet<T, kWidth>;
  using Weight =
      std::conditional_t<(sizeof(W) * kWidth > kPacketBytes), WideWeights, Packet<W, kWidth>>;

  const Scaling<W>& scaling;
  Weight first_weight = {};
  float squares = 0, scale = 0;

  __device__ __forceinline__ Weight LoadWeight(int64_t index, bool wanted = true) const {
    Weight ones;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) ones.Set(i, 1.0f);
    return LoadOr(ones, scaling.weight, index, wanted && scaling.weight);
  }

  __device__ __forceinline__ void Count(const Values& values) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) squares += values[i] * values[i];
  }

  // All threads of the row call this, once they have counted their packets.
  template <int kUse>
  __device__ __forceinline__ void FindScale(int64_t width) {
    scale = rsqrtf(RowSum<kUse>(squares) / static_cast<float>(width) + scaling.epsilon);
  }

  __device__ __forceinline__ Values Scaled(Values values, const Weight& weight) const {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      // A plain product of floats could merge with the addition of a residual, and not be rounded.
      values.Set(i, __fmul_rn(values[i] * scale, weight[i] + scaling.weight_offset));
    }
    return values;
  }
};

// The blocks of kMaxThreads that an SM must have registers for. On Hopper, it takes that many loads
// in flight to keep memory busy. Only a kernel without the loops over later packets is so small.
constexpr int ResidentBlocks(Prologue prologue, bool fits) {
  if (!kCompilingWgmma || !fits) return 0;
  return prologue == Prologue::kNormalizeAndAdd ? 3 : 4;
}

// `kFits` says that no thread has a second packet.
template <class T, class W, int kWidth, Prologue kPrologue, bool kFits>
__global__ void __launch_bounds__(kMaxThreads, ResidentBlocks(kPrologue, kFits))
    NormKernel(const __grid_constant__ NormParams<T, W> params) {
  using Values = Packet<T, kWidth>;
  constexpr bool kAdds = kPrologue != Prologue::kNone;
  constexpr bool kHasBranch = kPrologue == Prologue::kNormalizeAndAdd;
  params.early.Begin();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= params.rows) return;
  const T* input = params.input[row];
  const T* residual = kAdds ? params.residual[row] : nullptr;
  T* sum = kAdds ? params.sum[row] : nullptr;
  T* out = params.out[row];
  const int64_t packets = params.width / kWidth;
  const auto for_later_packets = [&](auto body) {
#pragma unroll 1
    for (int64_t index = threadIdx.x + blockDim.x; !kFits && index < packets; index += blockDim.x)
      body(index);
  };

  ThreadNorm<T, W, kWidth> norm{params.scaling}, branch{params.branch_scaling};
  const bool has_first = threadIdx.x < packets;
  norm.first_weight = norm.LoadWeight(threadIdx.x, has_first);
  branch.first_weight = branch.LoadWeight(threadIdx.x, has_first && kHasBranch);
  ptx::WaitForPreviousKernel();
  Values first = LoadOr(Values{}, input, threadIdx.x, has_first);
  const Values first_residual = LoadOr(Values{}, residual, threadIdx.x, has_first && kAdds);

  if constexpr (kHasBranch) {
    branch.Count(first);
    for_later_packets([&](int64_t index) { branch.Count(Values::Load(input, index)); });
    branch.template FindScale<0>(params.width);
    first = branch.Scaled(first, branch.first_weight);
  }

  const auto gather = [&](int64_t index, Values values, const Values& old) {
    if constexpr (kAdds) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values.Set(i, values[i] + old[i]);
      values.Store(sum, index);
    }
    norm.Count(values);
    return values;
  };
  if (has_first) first = gather(threadIdx.x, first, first_residual);
  for_later_packets([&](int64_t index) {
    const Values values = Values::Load(input, index);
    gather(index, kHasBranch ? branch.Scaled(values, branch.LoadWeight(index)) : values,
           kAdds ? Values::Load(residual, index) : Values{});
  });

  norm.template FindScale<1>(params.width);
  if (has_first) norm.Scaled(first, norm.first_weight).Store(out, threadIdx.x);
  for_later_packets([&](int64_t index) {
    norm.Scaled(Values::Load(kAdds ? sum : input, index), norm.LoadWeight(index)).Store(out, index);
  });
}

// A plain norm has no residual, and `branch_norm` is for Prologue::kNormalizeAndAdd.
template <Prologue kPrologue>
Status Normalize(const FusedAddRmsNorm& op, const RmsNorm& branch_norm, const Context& context) {
  const Tensor& out = op.input_out;
  const auto launch = [&](auto type, auto weight_type, auto width) {
    using T = typename decltype(type)::type;
    using W = typename decltype(weight_type)::type;
    const NormParams<T, W> params{out.rows<T>(),
                                  op.input.rows<const T>(),
                                  op.residual.rows<const T>(),
                                  op.residual_out.rows<T>(),
                                  out.shape.DropLast().count(),
                                  out.shape[-1],
                                  Scaling<W>::Of(op),
                                  Scaling<W>::Of(branch_norm),
                                  EarlyReads::Of(context, op.weight, branch_norm.weight)};
    const unsigned threads =
        std::min<int64_t>(RoundUp(params.width / width, kWarpSize), kMaxThreads);
    const unsigned rows_per_block = threads == kWarpSize ? kShortRowsPerBlock : 1;
    const LaunchShape shape{CeilDiv(params.rows, rows_per_block), dim3(threads, rows_per_block)};
    constexpr int kWidth = decltype(width)::value;
    if constexpr (kWidth > 1 && std::is_same_v<T, W>) {
      if (params.width / kWidth <= threads) {
        return Launch<NormKernel<T, W, kWidth, kPrologue, true>>(context, shape, params);
      }
    }
    return Launch<NormKernel<T, W, kWidth, kPrologue, false>>(context, shape, params);
  };
  const bool wide =
      FitWholePackets(out, op.input, op.residual, op.residual_out, op.weight, branch_norm.weight);
  return DispatchPackets(out.dtype, wide, [&](auto type, auto width) {
    if constexpr (kPrologue != Prologue::kNormalizeAndAdd) {  // The fold has no wider weights.
      if (HasWiderWeight(op.weight, op.input)) return launch(type, Type<float>{}, width);
    }
    return launch(type, type, width);
  });
}

}  // namespace infiniops::cuda::norm
