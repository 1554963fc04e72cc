// gemm for up to 16 rows of activations and [width, depth] weights. The time is that of reading
// the weights once, so they go from memory straight into tensor-core operands.
//
// A block owns a few rows of the weights, and its warps take turns along the depth. A sum does not
// care about the order of its terms, so no lane needs the depths that mma's layout names: each
// loads 16 adjacent bytes of weights and the same 16 of activations, and feeds them to two mma's.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/plans.h"
#include "providers/cuda/ptx/mma.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::gemm {

template <class T>
struct StreamingParams {
  Rows<char> out;
  bool out_is_float32;
  Rows<const uint4> activations;
  const uint4* weights;
  int64_t weight_layer_stride, weight_row_stride;
  LayerIndex layer;
  Rows<const T> bias;  // Its data is null if there is none.
  int64_t bias_step;
  float alpha, beta;
  int rows, width, depth_packets;

  static StreamingParams Of(const Gemm& op) {
    constexpr int kWidth = kPacketBytes / sizeof(T);
    const Tensor bias = op.beta == 0 ? Tensor{} : op.bias();
    return {op.out.rows<char>(),
            op.out.dtype == DType::kFloat32,
            op.a.rows<const uint4>(),
            op.b.as<const uint4>(),
            op.layer.present ? op.b.stride(0) / kWidth : 0,
            op.b.stride(-2) / kWidth,
            LayerOf(op.layer, op.b),
            bias.rows<const T>(),
            bias.present ? bias.stride(-1) : 0,
            op.alpha,
            op.beta,
            static_cast<int>(op.rows()),
            static_cast<int>(op.width()),
            static_cast<int>(op.depth() / kWidth)};
  }

  __device__ __forceinline__ void Store(int row, int column, float sum) const {
    sum *= alpha;
    if (bias.data) sum += beta * static_cast<float>(bias[row][column * bias_step]);
    if (out_is_float32) {
      reinterpret_cast<float*>(out[row])[column] = sum;
    } else {
      reinterpret_cast<T*>(out[row])[column] = static_cast<T>(sum);
    }
  }
};

// kRows: 8 or 16 rows of activations. kTiles: tiles of 8 weight rows in a block.
// kLoads: how many 64-byte pieces of each weight row a warp has in flight.
template <int kRowsValue, int kTilesValue, int kWarpsValue, int kLoadsValue>
struct StreamingTile {
  static constexpr int kRows = kRowsValue, kTiles = kTilesValue;
  static constexpr int kWarps = kWarpsValue, kLoads = kLoadsValue;
  static constexpr int kColumns = 8 * kTiles, kThreads = kWarps * kWarpSize;
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads)
    StreamingKernel(const __grid_constant__ StreamingParams<T> params) {
  constexpr int kHalves = Tile::kRows / 8;
  __shared__ float warp_sums[Tile::kWarps][Tile::kRows][Tile::kColumns];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int lane_row = lane / 4, lane_packet = lane % 4;
  const int first_column = blockIdx.x * Tile::kColumns;
  const int layer = params.layer.Read();

  // Rows past either edge repeat a row inside it, and their sums are dropped.
  const uint4* weights[Tile::kTiles];
#pragma unroll
  for (int tile = 0; tile < Tile::kTiles; ++tile) {
    const int column = min(first_column + 8 * tile + lane_row, params.width - 1);
    weights[tile] =
        params.weights + layer * params.weight_layer_stride + column * params.weight_row_stride;
  }
  const uint4* activations[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    activations[half] = params.activations[min(8 * half + lane_row, params.rows - 1)];
  }

  float sums[Tile::kTiles][4] = {};
  const int depth = layer == LayerIndex::kBad ? 0 : params.depth_packets;
  constexpr int kTurn = 4 * Tile::kLoads;
  for (int start = warp * kTurn; start < depth; start += Tile::kWarps * kTurn) {
    uint4 w[Tile::kLoads][Tile::kTiles] = {}, x[Tile::kLoads][2] = {};
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      const int packet = start + 4 * load + lane_packet;
#pragma unroll
      for (int tile = 0; tile < Tile::kTiles; ++tile) {
        if (packet < depth) w[load][tile] = ptx::LoadStreaming(weights[tile] + packet);
      }
    }
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      const int packet = start + 4 * load + lane_packet;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (packet < depth) x[load][half] = __ldg(activations[half] + packet);
      }
    }
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      const uint4 top = x[load][0], bottom = x[load][1];
#pragma unroll
      for (int tile = 0; tile < Tile::kTiles; ++tile) {
        const uint4 weight = w[load][tile];
        ptx::MultiplyAdd<T>(sums[tile], {{top.x, bottom.x, top.y, bottom.y}}, weight.x, weight.y);
        ptx::MultiplyAdd<T>(sums[tile], {{top.z, bottom.z, top.w, bottom.w}}, weight.z, weight.w);
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < Tile::kTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      warp_sums[warp][8 * (i / 2) + lane_row][8 * tile + 2 * lane_packet + i % 2] = sums[tile][i];
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < params.rows * Tile::kColumns; index += Tile::kThreads) {
    const int row = index / Tile::kColumns, column = index % Tile::kColumns;
    float sum = layer == LayerIndex::kBad ? NAN : 0.0f;
#pragma unroll
    for (int part = 0; part < Tile::kWarps; ++part) sum += warp_sums[part][row][column];
    if (first_column + column < params.width) params.Store(row, first_column + column, sum);
  }
}

template <class T, class Tile>
Status LaunchStreaming(const Gemm& op, const Context& context) {
  return Launch<StreamingKernel<T, Tile>>(
      context, {CeilDiv(op.width(), Tile::kColumns), dim3(Tile::kThreads)},
      StreamingParams<T>::Of(op));
}

}  // namespace infiniops::cuda::gemm
