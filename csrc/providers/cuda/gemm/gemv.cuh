// GEMV: gemm for one row of activations and [width, K] weights.
//
// The grid covers all the weights, so the hardware's block scheduler balances the load. A block
// computes a few columns of the result, and each thread takes a few packets along K. A thread loads
// all its weights into registers before it waits for the previous kernel.
//
// Each lane gives mma its own weights and the activations at the same K indices. So the wanted
// products lie on the diagonal of mma's result, one for every four lanes.
#pragma once

#include "providers/cuda/gate.cuh"
#include "providers/cuda/gemm/epilogue.cuh"
#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/ptx/mma.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::gemm {

constexpr int kGemvMaxWarps = 16;

// The norms that a GemvKernel works out. `kGeneral` adds a weight offset and a branch's norm, so
// that the models without them do not pay for them.
enum class GemvNorms { kNone, kPlain, kGeneral };

// The parameters of GemvKernel.
template <class T>
struct GemvParams {
  Matrix<const uint4> weights;
  int64_t layer_stride;
  LayerIndex layer;
  EarlyReads early;  // Of the weights, the norms' too.
  int packets;       // Along K.
  int width;         // Of `out`.
  int block_columns;
  bool gates;  // If so, a block's columns alternate between `gate` and `up`.
  Activation activation;
  int64_t steps[2];  // From the weights of a block's even and odd columns to the next.
  const uint4* activations;
  FoldedNorm<T> norm;
  char* out;  // The gemm's, or the gate's.
  Epilogue<T> epilogue;
  BranchNorm branch_norm;
};

// The columns of a block, and the packets that each thread loads for each column.
template <int kColumnsValue, int kLoadsValue>
struct GemvTile {
  static constexpr int kColumns = kColumnsValue, kLoads = kLoadsValue;
  static constexpr int kMaxK = kGemvMaxWarps * kWarpSize * kLoads * kPacketK;
};

// The fastest tiles on an H200, for each range of K.
using SmallKTile = GemvTile<8, 2>;
using MediumKTile = GemvTile<4, 4>;
using LargeKTile = GemvTile<2, 4>;
using HugeKTile = GemvTile<2, 8>;
constexpr int kMaxSmallK = 1024;    // Twice that with a norm, which more columns pay for.
constexpr int kMaxMediumK = 10240;  // Past it, an SM has registers for one block.

// One thread block's work in GemvKernel.
template <class T, class Tile, GemvNorms kNorms>
struct GemvBlock {
  using Activations = uint4[Tile::kLoads];
  static constexpr int kDiagonal = 8;
  static constexpr bool kHasNorm = kNorms != GemvNorms::kNone;
  static constexpr bool kIsGeneral = kNorms == GemvNorms::kGeneral;
  // Registers for the weights, the activations, the norms' weights and residual, and the rest.
  static constexpr int kRegisters =
      4 * Tile::kLoads * (Tile::kColumns + 1 + 2 * kHasNorm + kIsGeneral) + 16 + 16 * kHasNorm;

  // The warps' partial sums, in shared memory.
  struct Shared {
    float sums[kGemvMaxWarps][Tile::kColumns][kDiagonal];
    float squares[1 + kIsGeneral][kGemvMaxWarps];
  };

  const GemvParams<T>& params;
  Shared& shared;

  __device__ __forceinline__ void Run() const {
    const int layer = params.layer.Read(), lane = threadIdx.x % kWarpSize;
    uint4 weights[Tile::kColumns][Tile::kLoads];
    const uint4* source =
        params.weights[FirstColumn()] + max(layer, 0) * params.layer_stride + PacketOf(0);
#pragma unroll
    for (int column = 0; column < Tile::kColumns; source += params.steps[column++ % 2]) {
#pragma unroll
      for (int load = 0; load < Tile::kLoads; ++load) {
        weights[column][load] = ptx::LoadStreaming(source + load * kWarpSize, Has(load));
      }
    }

    Activations x = {};
    if constexpr (kHasNorm) {
      LoadNormed(x);
    } else {
      ptx::WaitForPreviousKernel();
      Load(params.activations, x);
    }

#pragma unroll
    for (int column = 0; column < Tile::kColumns; ++column) {
      float sums[4] = {};
#pragma unroll
      for (int load = 0; load < Tile::kLoads; ++load) {
        const uint4 own = x[load], weight = weights[column][load];
        ptx::Mma<T>(sums, {{own.x, own.x, own.y, own.y}}, weight.x, weight.y);
        ptx::Mma<T>(sums, {{own.z, own.z, own.w, own.w}}, weight.z, weight.w);
      }
      if (lane % 4 == lane / 8) {
        shared.sums[threadIdx.x / kWarpSize][column][lane / 4] = lane / 4 % 2 ? sums[1] : sums[0];
      }
    }
    __syncthreads();
    Store(layer == LayerIndex::kBad);
  }

 private:
  static __device__ __forceinline__ int PacketOf(int load) {
    return (threadIdx.x / kWarpSize * Tile::kLoads + load) * kWarpSize + threadIdx.x % kWarpSize;
  }

  __device__ __forceinline__ bool Has(int load) const { return PacketOf(load) < params.packets; }

  // The block's first column of `out`. The last block moves back from the edge, and leaves the
  // overlap to the one before.
  __device__ __forceinline__ int FirstColumn() const {
    return min(static_cast<int>(blockIdx.x) * params.block_columns,
               params.width - params.block_columns);
  }

  __device__ __forceinline__ void Load(const uint4* source, Activations& x) const {
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      if (Has(load) && source) x[load] = source[PacketOf(load)];
    }
  }

  __device__ __forceinline__ void LoadFactors(const uint4* weight, Activations& factors) const {
#pragma unroll
    for (uint4& factor : factors) factor = FoldedNorm<T>::Ones();
    Load(weight, factors);
  }

  // What normalises the row. `warp_squares` is shared memory that nothing else uses.
  __device__ __forceinline__ float ScaleOf(const Activations& x, float epsilon,
                                           float* warp_squares) const {
    float squares = 0;
#pragma unroll
    for (const uint4& packet : x) squares += FoldedNorm<T>::Squares(packet);
    squares = WarpSum(squares);
    const int lane = threadIdx.x % kWarpSize;
    if (lane == 0) warp_squares[threadIdx.x / kWarpSize] = squares;
    __syncthreads();
    return params.norm.Scale(WarpSum(lane * kWarpSize < blockDim.x ? warp_squares[lane] : 0),
                             epsilon);
  }

  __device__ __forceinline__ void LoadNormed(Activations& x) const {
    const FoldedNorm<T>& norm = params.norm;
    const BranchNorm& branch = params.branch_norm;
    Activations factors, branch_factors, old = {};
    LoadFactors(norm.weight, factors);
    if constexpr (kIsGeneral) LoadFactors(branch.weight, branch_factors);
    ptx::WaitForPreviousKernel();
    Load(norm.input.data, x);
    Load(norm.residual.data, old);
    if constexpr (kIsGeneral) {
      if (branch.present) {
        const float scale = ScaleOf(x, branch.epsilon, shared.squares[1]);
#pragma unroll
        for (int load = 0; load < Tile::kLoads; ++load) {
          if (!Has(load)) continue;
          x[load] = norm.Scaled(x[load], scale, branch_factors[load], branch.weight_offset);
        }
      }
    }
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) x[load] = norm.Add(x[load], old[load]);
    const float scale = ScaleOf(x, norm.epsilon, shared.squares[0]);
    const float offset = kIsGeneral ? norm.weight_offset : kNoWeightOffset;
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      if (!Has(load)) continue;
      const uint4 sum = x[load];
      x[load] = norm.Scaled(sum, scale, factors[load], offset);
      if (blockIdx.x > 0) continue;
      norm.out.data[PacketOf(load)] = x[load];
      if (norm.sum.data) norm.sum.data[PacketOf(load)] = sum;
    }
  }

  // Eight lanes add up one element.
  __device__ __forceinline__ void Store(bool poisoned) const {
    constexpr int kParts = Tile::kColumns * kDiagonal;
#pragma unroll 1
    for (int part = threadIdx.x; part < RoundUp(kParts, kWarpSize); part += blockDim.x) {
      const int column = min(part, kParts - 1) / kDiagonal;
      const bool gates = params.gates;
      const int out_column = FirstColumn() + (column >> gates);
      float sum = poisoned ? NAN : 0.0f;
#pragma unroll 4
      for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
        sum += shared.sums[warp][column][part % kDiagonal];
      }
#pragma unroll
      for (int gap = 1; gap < kDiagonal; gap *= 2) sum += __shfl_xor_sync(kFullWarp, sum, gap);
      sum = params.epilogue.Finish(params.epilogue.bias.data,
                                   out_column + (column & gates) * params.width, sum);
      const float partner = __shfl_xor_sync(kFullWarp, sum, kDiagonal);
      if (part >= kParts || part % (kDiagonal << gates) ||
          out_column < blockIdx.x * params.block_columns)
        continue;
      if (gates) sum = Gated<T>(params.activation, Rounded<T>(sum), Rounded<T>(partner));
      params.epilogue.Put(params.out, out_column, sum);
    }
  }
};

template <class T, class Tile, GemvNorms kNorms>
__global__ void __maxnreg__(std::min(128, GemvBlock<T, Tile, kNorms>::kRegisters))
    GemvKernel(const __grid_constant__ GemvParams<T> params) {
  using Block = GemvBlock<T, Tile, kNorms>;
  __shared__ typename Block::Shared shared;
  params.early.Begin();
  Block{params, shared}.Run();
}

template <class T, class Tile, GemvNorms kNorms>
Status LaunchGemv(const GemmFold& fold, const Context& context) {
  const Gemm& op = fold.gemm;
  const Tensor& out = fold.gate ? fold.gate->out : op.out;
  const int width = out.shape[-1], packets = op.size_k() / kPacketK;
  const int64_t stride = op.b.stride(-2) / kPacketK;
  const GemvParams<T> params{
      {op.b.as<const uint4>(), stride},
      op.layer.present ? op.b.stride(0) / kPacketK : 0,
      LayerOf(op.layer, op.b),
      EarlyReads::Of(context, op.b, op.layer, fold.norm ? fold.norm->weight : Tensor{},
                     fold.branch_norm ? fold.branch_norm->weight : Tensor{}),
      packets,
      width,
      fold.gate ? Tile::kColumns / 2 : Tile::kColumns,
      fold.gate.has_value(),
      fold.activation(),
      {fold.gate ? width * stride : stride, fold.gate ? (1 - width) * stride : stride},
      op.a.as<const uint4>(),
      FoldedNorm<T>::Of(fold.norm),
      out.as<char>(),
      Epilogue<T>::Of(op),
      BranchNorm::Of(fold.branch_norm)};
  LaunchShape shape{CeilDiv(op.width(), Tile::kColumns),
                    dim3(RoundUp(CeilDiv(packets, Tile::kLoads), kWarpSize))};
  shape.carveout = kCarveoutForL1;
  return Launch<GemvKernel<T, Tile, kNorms>>(context, shape, params);
}

inline bool IsGemv(const Gemm& op) {
  return op.rows() == 1 && op.trans_b && op.width() >= SmallKTile::kColumns &&
         op.size_k() <= HugeKTile::kMaxK;
}

inline GemvNorms NormsOf(const GemmFold& fold) {
  if (!fold.norm) return GemvNorms::kNone;
  const bool is_general = fold.branch_norm || IsWeightOffset(fold.norm->weight_offset);
  return is_general ? GemvNorms::kGeneral : GemvNorms::kPlain;
}

inline bool GemvTakesNorms(const GemmFold& fold) {
  const int64_t size_k = fold.gemm.size_k();
  if (NormsOf(fold) != GemvNorms::kGeneral) return !fold.norm || size_k <= kMaxMediumK;
  return size_k <= SmallKTile::kMaxK &&
         (!fold.branch_norm || FitWholePackets(fold.branch_norm->weight));
}

template <class T>
Status RunGemv(const GemmFold& fold, const Context& context) {
  constexpr GemvNorms kNone = GemvNorms::kNone, kPlain = GemvNorms::kPlain;
  const int64_t size_k = fold.gemm.size_k();
  if (NormsOf(fold) == GemvNorms::kGeneral) {
    // With four packets a thread, a second norm's weight would not fit the registers.
    return LaunchGemv<T, SmallKTile, GemvNorms::kGeneral>(fold, context);
  }
  if (fold.norm) {
    return size_k <= 2 * kMaxSmallK ? LaunchGemv<T, SmallKTile, kPlain>(fold, context)
                                    : LaunchGemv<T, MediumKTile, kPlain>(fold, context);
  }
  if (size_k <= kMaxSmallK) return LaunchGemv<T, SmallKTile, kNone>(fold, context);
  if (size_k <= kMaxMediumK) return LaunchGemv<T, MediumKTile, kNone>(fold, context);
  if (size_k <= LargeKTile::kMaxK) return LaunchGemv<T, LargeKTile, kNone>(fold, context);
  return LaunchGemv<T, HugeKTile, kNone>(fold, context);
}

}  // namespace infiniops::cuda::gemm
