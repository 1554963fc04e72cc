// gemm for up to 16 rows of activations and [width, K] weights. It is bound by the time to read the
// weights once, so they go from global memory straight into tensor-core operands.
//
// A block owns a few rows of the weights, and its warps split K in interleaved ranges. A dot
// product does not depend on the order of its terms, so a lane need not hold the K indices that
// mma's layout assigns to it. Each lane loads 16 adjacent bytes of weights and the matching 16 of
// activations, and passes them to two mma instructions.
//
// An mma row belongs to four lanes, which load half a cache line. To load whole lines, each real
// row takes two mma rows, one for each half, and the products of different halves are dropped.
#pragma once

#include "providers/cuda/gemm/epilogue.cuh"
#include "providers/cuda/ptx/mma.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::gemm {

// The parameters of StreamingKernel.
template <class T>
struct StreamingParams {
  Epilogue<T> epilogue;
  Rows<const uint4> activations;
  const uint4* weights;
  int64_t weight_layer_stride, weight_row_stride;
  LayerIndex layer;
  int rows, width, k_packets;
  EarlyReads early;  // Of the weights.

  static StreamingParams Of(const Gemm& op, const Context& context) {
    constexpr int kWidth = kPacketBytes / sizeof(T);
    return {Epilogue<T>::Of(op),
            op.a.rows<const uint4>(),
            op.b.as<const uint4>(),
            op.layer.present ? op.b.stride(0) / kWidth : 0,
            op.b.stride(-2) / kWidth,
            LayerOf(op.layer, op.b),
            static_cast<int>(op.rows()),
            static_cast<int>(op.width()),
            static_cast<int>(op.size_k() / kWidth),
            EarlyReads::Of(context, op.b, op.layer)};
  }
};

// The shape of a block. One load takes 128 bytes from each of four rows, a quad. A block has
// `kRowQuads` of activations and `kColumnQuads` of weights, and a warp keeps `kLoads` loads of each
// in flight.
template <int kRowQuadsValue, int kColumnQuadsValue, int kWarpsValue, int kLoadsValue>
struct StreamingTile {
  static constexpr int kRowQuads = kRowQuadsValue, kColumnQuads = kColumnQuadsValue;
  static constexpr int kWarps = kWarpsValue, kLoads = kLoadsValue;
  static constexpr int kRows = 4 * kRowQuads, kColumns = 4 * kColumnQuads;
  static constexpr int kThreads = kWarps * kWarpSize;
};

// Without the 1 in its bounds, ptxas saves registers by issuing one load at a time.
template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    StreamingKernel(const __grid_constant__ StreamingParams<T> params) {
  constexpr int kPairs = CeilDiv(Tile::kRowQuads, 2);  // An mma takes two quads of activations.
  __shared__ float warp_sums[Tile::kWarps][Tile::kRows][Tile::kColumns];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int lane_row = lane / 8, lane_packet = lane % 8;
  const int first_column = blockIdx.x * Tile::kColumns;
  params.early.Begin();
  const int layer = params.layer.Read();

  // Rows past either edge repeat a row inside it, and their sums are dropped.
  const uint4 *weights[Tile::kColumnQuads], *activations[Tile::kRowQuads];
#pragma unroll
  for (int quad = 0; quad < Tile::kColumnQuads; ++quad) {
    const int column = min(first_column + 4 * quad + lane_row, params.width - 1);
    weights[quad] =
        params.weights + layer * params.weight_layer_stride + column * params.weight_row_stride;
  }
#pragma unroll
  for (int quad = 0; quad < Tile::kRowQuads; ++quad) {
    activations[quad] = params.activations[min(4 * quad + lane_row, params.rows - 1)];
  }

  float sums[kPairs][Tile::kColumnQuads][4] = {};
  const int size_k = layer == LayerIndex::kBad ? 0 : params.k_packets;
  constexpr int kWarpPackets = 8 * Tile::kLoads;
#pragma unroll 1
  for (int start = warp * kWarpPackets; start < size_k; start += Tile::kWarps * kWarpPackets) {
    uint4 w[Tile::kLoads][Tile::kColumnQuads] = {}, x[Tile::kLoads][2 * kPairs] = {};
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      const int packet = start + 8 * load + lane_packet;
#pragma unroll
      for (int quad = 0; quad < Tile::kColumnQuads; ++quad) {
        w[load][quad] = ptx::LoadStreaming(weights[quad] + packet, packet < size_k);
      }
    }
    ptx::WaitForPreviousKernel();
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
      const int packet = start + 8 * load + lane_packet;
#pragma unroll
      for (int quad = 0; quad < Tile::kRowQuads; ++quad) {
        if (packet < size_k) x[load][quad] = activations[quad][packet];
      }
    }
#pragma unroll
    for (int load = 0; load < Tile::kLoads; ++load) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint4 top = x[load][2 * pair], bottom = x[load][2 * pair + 1];
#pragma unroll
        for (int quad = 0; quad < Tile::kColumnQuads; ++quad) {
          const uint4 weight = w[load][quad];
          ptx::Mma<T>(sums[pair][quad], {{top.x, bottom.x, top.y, bottom.y}}, weight.x, weight.y);
          ptx::Mma<T>(sums[pair][quad], {{top.z, bottom.z, top.w, bottom.w}}, weight.z, weight.w);
        }
      }
    }
  }

  ptx::WaitForPreviousKernel();  // This warp may have had no part of K.
  // A lane has one half of a row of activations against both halves of a row of weights.
  const bool second_half = lane_packet >= 4;
#pragma unroll
  for (int row_quad = 0; row_quad < Tile::kRowQuads; ++row_quad) {
#pragma unroll
    for (int quad = 0; quad < Tile::kColumnQuads; ++quad) {
      const float* both = sums[row_quad / 2][quad] + row_quad % 2 * 2;
      float sum = second_half ? both[1] : both[0];
      sum += __shfl_xor_sync(kFullWarp, sum, 4);
      if (!second_half) warp_sums[warp][4 * row_quad + lane_row][4 * quad + lane_packet] = sum;
    }
  }
  __syncthreads();
  for (int index = threadIdx.x; index < params.rows * Tile::kColumns; index += Tile::kThreads) {
    const int row = index / Tile::kColumns, column = index % Tile::kColumns;
    float sum = layer == LayerIndex::kBad ? NAN : 0.0f;
#pragma unroll
    for (int part = 0; part < Tile::kWarps; ++part) sum += warp_sums[part][row][column];
    if (first_column + column < params.width)
      params.epilogue.Store(row, first_column + column, sum);
  }
}

template <class T, class Tile>
Status LaunchStreaming(const Gemm& op, const Context& context) {
  return Launch<StreamingKernel<T, Tile>>(
      context, {CeilDiv(op.width(), Tile::kColumns), dim3(Tile::kThreads)},
      StreamingParams<T>::Of(op, context));
}

}  // namespace infiniops::cuda::gemm
