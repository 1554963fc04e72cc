// The second kernel of split-KV decode attention. It merges the splits of the sequences that lie in
// more than one shard.
//
// On Hopper it starts beside the decode kernel, and computes its addresses before it waits. In a
// test with a decode kernel that only reads, that was faster than merging in the same launch, after
// flags or after a grid-wide barrier. Merging within a cluster was faster only on the shortest
// call, by 0.3 us, and cannot adapt to ragged lengths.
#pragma once

#include "providers/cuda/attention/decode_shard.cuh"
#include "providers/cuda/attention/partial.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda::attention {

// The partial results that the decode kernel leaves for the merge kernel. Its pointers are null if
// no sequence can be split.
struct DecodeWorkspace {
  float* outputs;  // [shards, query_tiles, 2, tile_rows, head_size]
  float* lses;     // [shards, query_tiles, 2, tile_rows]
  int tile_rows, head_size;

  static DecodeWorkspace Of(const Tensor& bytes, const DecodePlan& plan, int shards,
                            int head_size) {
    float* const outputs = bytes.as<float>();
    return {outputs, outputs + plan.PartialRows(shards) * head_size, plan.tile_rows.value,
            head_size};
  }

  // A block may hold the first split of one sequence, and a later split of another.
  __device__ __forceinline__ PartialPlace At(int block, bool first_split, int row,
                                             int channel) const {
    const unsigned index = (2 * block + first_split) * tile_rows + row;
    return {outputs + (index * head_size + channel), lses + index};
  }
};

// The KV head and the query rows of one block.
struct QueryTile {
  int kv_head, first, count;

  __device__ __forceinline__ QueryTile(const DecodePlan& plan, int index) {
    kv_head = plan.row_tiles.Quotient(index);
    first = plan.row_tiles.Remainder(index) * DecodePlan::kWideRows;
    count = min(plan.rows - first, DecodePlan::kWideRows);
  }
};

// The parameters of DecodeMergeKernel.
template <class T>
struct DecodeMergeParams {
  KeySharding sharding;
  DecodePlan plan;
  AttentionOutputs<T> outputs;
  DecodeWorkspace workspace;
  Divisor row_columns;  // A column is four channels.
  int rounds;           // The most columns that a thread takes.
};

constexpr int kMergeThreads = 128;
// For wide tiles. Before Hopper, the registers that 8 blocks leave to each thread are too few.
#if __CUDA_ARCH__ >= 900
constexpr int kMergeBlocksPerSm = 8;
#else
constexpr int kMergeBlocksPerSm = 6;
#endif

// blockIdx.y names a border between two shards. A sequence with many splits crosses many borders,
// and the blocks of those borders divide its columns among them. That leaves several lanes for each
// column, which divide its splits. All this indexing is done while the decode kernel still runs.
// With the rows of a wide tile, a grid that took all columns in one round would need several waves.
template <class T, int kTileKeys, bool kIsWide>
__global__ void __launch_bounds__(kMergeThreads, kIsWide ? kMergeBlocksPerSm : 0)
    DecodeMergeKernel(const __grid_constant__ DecodeMergeParams<T> params) {
  using Shard = DecodeShard<kTileKeys>;
  constexpr int kMaxLanes = 8;
  ptx::AllowNextKernel();  // The decode kernel has waited for all that this one reads early.
  const DecodePlan& plan = params.plan;
  const Shard shard(params.sharding, blockIdx.y + 1);
  const int rounds = kIsWide ? params.rounds : 1;
  int border = 0, splits = 0, lanes = 0;
  if (shard.left > 0 && shard.first_tile > 0) {
    const int tiles_after =
        Shard::TilesOf(params.sharding.sequences.Get(shard.sequence)) - shard.first_tile;
    border = (shard.first_tile - 1) / shard.size;  // Among this sequence's.
    splits = border + 1 + CeilDiv(tiles_after, shard.size);
    lanes = min(1 << (31 - __clz(max((splits - 1) / rounds, 1))), kMaxLanes);
  }
  const int columns = plan.ShardRows() * params.row_columns.value;
  // Consecutive warps' work goes to different blocks, since many busy warps on one SM would queue.
  int warp = (WarpIndex() * gridDim.x + blockIdx.x) * (splits - 1) + border;
  if (warp * kWarpSize >= columns * lanes || splits == 0) {
    if (blockIdx.x == 0 && blockIdx.y == 0) ptx::WaitForPreviousKernel();
    return;
  }

#pragma unroll 1
  do {
    const int wanted = (warp * kWarpSize + threadIdx.x % kWarpSize) / lanes;
    const int column = min(wanted, columns - 1), shard_row = params.row_columns.Quotient(column);
    const int channel = 4 * params.row_columns.Remainder(column);
    const int query_tile = plan.tile_rows.Quotient(shard_row);
    const int row = plan.tile_rows.Remainder(shard_row), first_shard = blockIdx.y - border;
    const QueryTile rows(plan, query_tile);
    const bool stores = wanted < columns && row < rows.count && threadIdx.x % lanes == 0;
    const auto target = params.outputs.At(shard.sequence, rows.kv_head, rows.first + row, channel);
    const PartialResult merged =
        MergeSplits</*in flight=*/kIsWide ? 8 : 5, kMaxLanes>(splits, lanes, [&](int split) {
          const int block = (first_shard + split) * plan.query_tiles.value + query_tile;
          return params.workspace.At(block, split == 0, row, channel);
        });
    if (stores) merged.Store(target);
    warp += kMergeThreads / kWarpSize * gridDim.x * (splits - 1);
  } while (kIsWide && warp * kWarpSize < columns * lanes);
}

}  // namespace infiniops::cuda::attention
