// The epilogue of a warp that has summed over all the keys of its rows.
#pragma once

#include "providers/cuda/attention/operands.cuh"

namespace infiniops::cuda::attention {

// Writes a warp's rows through shared memory, so that each lane stores 16 adjacent bytes.
template <class T, class Tile, class Attention>
__device__ __forceinline__ void StoreRows(const Attention& attention,
                                          typename Tile::SharedQueries staging,
                                          const AttentionOutputs<T>& outputs, int head_size,
                                          int sequence, int kv_head, int first_row, int rows) {
  constexpr int kChunkChannels = Tile::SharedQueries::kChunkChannels;
  const int lane = threadIdx.x % kWarpSize;
  __syncwarp();
#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += 8) {
    const int tile = row / 16, half = row / 8 % 2;
#pragma unroll
    for (int block = 0; block < Tile::kDim / 8; ++block) {
      const float2 pair = attention.Pair(tile, half, block);
      staging.template Pair<typename Tile::Cache>(row, block) = PackPair<T>(pair.x, pair.y);
    }
    if (lane % 4 == 0 && row + lane / 4 < rows) {
      outputs.StoreLse(sequence, kv_head, first_row + row + lane / 4, attention.lse[tile][half]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += 4) {
    if (row + lane / 8 >= rows) break;
    T* const target = outputs.out.At(sequence, kv_head, first_row + row + lane / 8);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kDim / kChunkChannels; chunk += 8) {
      if ((chunk + lane % 8) * kChunkChannels >= head_size) break;
      reinterpret_cast<uint4*>(target)[chunk + lane % 8] =
          staging.template At<uint4>(staging.Address(lane / 8, lane % 8, row, chunk));
    }
  }
}

}  // namespace infiniops::cuda::attention
