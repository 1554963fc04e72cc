// gemm for what the other kernels leave: the rows of a large decode batch, and [K, width] weights
// of any width.
//
// A block owns some columns of up to 64 rows. Both operands pass through a ring of shared memory,
// and each warp multiplies a quarter of a stage's range of K.
#pragma once

#include "providers/cuda/gemm/epilogue.cuh"
#include "providers/cuda/gemm/unaligned_tile.cuh"

namespace infiniops::cuda::gemm {

// The parameters of TiledKernel.
template <class T>
struct TiledParams {
  Epilogue<T> epilogue;
  Rows<const T> activations;
  const T* weights;
  int64_t weight_layer_stride, weight_row_stride;
  LayerIndex layer;
  int rows, width, size_k, row_blocks;
};

// The order of the weights' axes in memory, and whether their rows are aligned to 16 bytes.
enum WeightLayout { kNByK, kKByN, kKByUnalignedN };

// The tile sizes and the shared memory layout of TiledKernel.
template <class T, int kRowTilesValue, int kLayout, int kColumnsValue = 32>
struct TiledTile {
  static constexpr int kRowTiles = kRowTilesValue, kRows = 16 * kRowTiles;
  static constexpr bool kKMajor = kLayout == kNByK, kUnaligned = kLayout == kKByUnalignedN;
  static constexpr int kColumns = kColumnsValue, kTileK = kColumns == 32 ? 128 : 64;
  static constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
  static constexpr int kWeightRows = kKMajor ? kColumns : kTileK;
  using Activations = SharedTile<T, kTileK>;
  using Weights = SharedTile<T, kKMajor ? kTileK : kColumns>;
  using Unaligned = UnalignedTile<T, kTileK, kColumns>;
  static constexpr int kStageBytes =
      kRows * kTileK * sizeof(T) + (kUnaligned ? Unaligned::kBytes : kColumns * kTileK * sizeof(T));
  // Three of the widest blocks fit an SM.
  static constexpr int kStages = (kColumns == 128 ? 72 : 96) * 1024 / kStageBytes;
  using WarpSums = float[kWarps][kRows][kColumns + 8];  // The padding spreads rows over the banks.
  static constexpr int kSharedBytes = std::max<int>(kStages * kStageBytes, sizeof(WarpSums));
  static_assert(kStages >= 3 && kSharedBytes <= kPortableSharedBytes);
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads)
    TiledKernel(const __grid_constant__ TiledParams<T> params) {
  using Activations = typename Tile::Activations;
  using Weights = typename Tile::Weights;
  BeginKernel();
  const int warp = WarpIndex(), lane = threadIdx.x % kWarpSize;
  // Neighbouring blocks have the same weights, which then come from memory once.
  const int first_row = blockIdx.x % params.row_blocks * Tile::kRows;
  const int first_column = blockIdx.x / params.row_blocks * Tile::kColumns;
  const int layer = params.layer.Read(), size_k = layer == LayerIndex::kBad ? 0 : params.size_k;
  const T* const weights = params.weights + layer * params.weight_layer_stride;

  constexpr int kWarpRows = Tile::kRows / Tile::kWarps,
                kWarpWeightRows = Tile::kWeightRows / Tile::kWarps;
  const auto lane_row = [&](int i) {
    return first_row + warp * kWarpRows + i * Activations::kFillRows + Activations::FilledRow();
  };
  const T* lane_sources[kWarpRows / Activations::kFillRows];
#pragma unroll
  for (int i = 0; i < kWarpRows / Activations::kFillRows; ++i)
    lane_sources[i] = params.activations[lane_row(i)];
  const auto activations_of = [](int stage) {
    return Activations{ptx::SharedAddress(ptx::DynamicShared()) + stage * Tile::kStageBytes};
  };
  const auto weights_of = [&](int stage) {
    return Weights{activations_of(stage).Skip(Tile::kRows).base};
  };
  const auto unaligned_of = [&](int stage) {
    return typename Tile::Unaligned{weights_of(stage).base, weights + first_column,
                                    params.weight_row_stride};
  };
  const auto fill = [&](int stage, int start) {
    if (start < size_k) {
#pragma unroll
      for (int i = 0; i < kWarpRows / Activations::kFillRows; ++i) {
        activations_of(stage).Fill(warp * kWarpRows + i * Activations::kFillRows,
                                   lane_sources[i] + start, lane_row(i) < params.rows,
                                   size_k - start);
      }
      if constexpr (Tile::kUnaligned) {
        unaligned_of(stage).template Fill<Tile::kThreads>(start, size_k,
                                                          params.width - first_column);
      }
      const int row_start = Tile::kKMajor ? first_column : start,
                row_end = Tile::kKMajor ? params.width : size_k;
      const int channel = Tile::kKMajor ? start : first_column,
                channel_end = Tile::kKMajor ? size_k : params.width;
#pragma unroll
      for (int row = 0; !Tile::kUnaligned && row < kWarpWeightRows; row += Weights::kFillRows) {
        const int own = row_start + warp * kWarpWeightRows + row + Weights::FilledRow();
        weights_of(stage)
            .Skip(warp * kWarpWeightRows)
            .Fill(row, weights + own * params.weight_row_stride + channel, own < row_end,
                  channel_end - channel);
      }
    }
    ptx::CommitCopies();
  };

#pragma unroll 1
  for (int stage = 0; stage < Tile::kStages - 1; ++stage) fill(stage, stage * Tile::kTileK);
  float sums[Tile::kRowTiles][Tile::kColumns / 8][4] = {};
  for (int start = 0, stage = 0; start < size_k; start += Tile::kTileK) {
    ptx::WaitForCopies<Tile::kStages - 2>();
    __syncthreads();
    fill((stage == 0 ? Tile::kStages : stage) - 1, start + (Tile::kStages - 1) * Tile::kTileK);
    constexpr int kWarpSteps = Tile::kTileK / 16 / Tile::kWarps;
#pragma unroll
    for (int i = 0; i < kWarpSteps; ++i) {
      const int step = warp * kWarpSteps + i;
      ptx::Fragment a[Tile::kRowTiles];
#pragma unroll
      for (int tile = 0; tile < Tile::kRowTiles; ++tile)
        a[tile] = activations_of(stage).template LoadA<T>(tile, step);
#pragma unroll
      for (int block = 0; block < Tile::kColumns / 16; ++block) {
        const ptx::Fragment b = Tile::kUnaligned ? unaligned_of(stage).LoadB(step, block)
                                : Tile::kKMajor
                                    ? weights_of(stage).template LoadB<T>(block, step)
                                    : weights_of(stage).template LoadBTransposed<T>(step, block);
#pragma unroll
        for (int tile = 0; tile < Tile::kRowTiles; ++tile) {
          ptx::Mma<T>(sums[tile][2 * block], a[tile], b.part[0], b.part[1]);
          ptx::Mma<T>(sums[tile][2 * block + 1], a[tile], b.part[2], b.part[3]);
        }
      }
    }
    stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
  }

  __syncthreads();
  auto& warp_sums = *reinterpret_cast<typename Tile::WarpSums*>(ptx::DynamicShared());
#pragma unroll
  for (int row = 0; row < Tile::kRows; row += 8) {
#pragma unroll
    for (int block = 0; block < Tile::kColumns / 8; ++block) {
      const float* pair = sums[row / 16][block] + row / 8 % 2 * 2;
      *reinterpret_cast<float2*>(&warp_sums[warp][row + lane / 4][ChannelOrder<T>::Of(block)]) = {
          pair[0], pair[1]};
    }
  }
  __syncthreads();
  const int column = threadIdx.x % Tile::kColumns, rows = min(Tile::kRows, params.rows - first_row);
  if (first_column + column >= params.width) return;
  for (int row = threadIdx.x / Tile::kColumns; row < rows; row += Tile::kThreads / Tile::kColumns) {
    float sum = layer == LayerIndex::kBad ? NAN : 0.0f;
#pragma unroll
    for (int part = 0; part < Tile::kWarps; ++part) sum += warp_sums[part][row][column];
    params.epilogue.Store(first_row + row, first_column + column, sum);
  }
}

template <class T, int kRowTiles>
Status LaunchTiled(const Gemm& op, const Context& context) {
  const auto launch = [&](auto tile) {
    using Tile = decltype(tile);
    const int rows = op.rows(), width = op.width(), row_blocks = CeilDiv(rows, Tile::kRows);
    const TiledParams<T> params{Epilogue<T>::Of(op),
                                op.a.rows<const T>(),
                                op.b.as<const T>(),
                                op.layer.present ? op.b.stride(0) : 0,
                                op.b.stride(-2),
                                LayerOf(op.layer, op.b),
                                rows,
                                width,
                                static_cast<int>(op.size_k()),
                                row_blocks};
    const int64_t blocks = int64_t{row_blocks} * CeilDiv(width, Tile::kColumns);
    return Launch<TiledKernel<T, Tile>>(context, {blocks, dim3(Tile::kThreads), Tile::kSharedBytes},
                                        params);
  };
  if (op.trans_b) return launch(TiledTile<T, kRowTiles, kNByK>{});
  if (FitWholePackets(op.b)) return launch(TiledTile<T, kRowTiles, kKByN>{});
  // Long contiguous reads are much faster, so use the widest tile that still gives enough blocks.
  const int64_t columns_per_sm = op.width() / context.device.sm_count;
  if constexpr (kRowTiles <= 2) {
    if (columns_per_sm >= 2 * 128) return launch(TiledTile<T, kRowTiles, kKByUnalignedN, 128>{});
  }
  if (columns_per_sm >= 64) return launch(TiledTile<T, kRowTiles, kKByUnalignedN, 64>{});
  return launch(TiledTile<T, kRowTiles, kKByUnalignedN>{});
}

}  // namespace infiniops::cuda::gemm
