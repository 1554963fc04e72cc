// Joins the pieces of the sequences that several decode blocks shared.
#pragma once

#include "providers/cuda/attention/decode_share.cuh"
#include "providers/cuda/attention/partial.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda::attention {

// Where blocks leave partial results for the merge kernel. All null if no sequence can be split.
struct DecodeWorkspace {
  float* outputs;  // [shares, lanes, 2, tile_rows, head_size]
  float* lses;     // [shares, lanes, 2, tile_rows]
  int tile_rows, head_size;

  static DecodeWorkspace Of(const Tensor& bytes, const DecodePlan& plan, int shares,
                            int head_size) {
    float* const outputs = bytes.as<float>();
    return {outputs, outputs + plan.PartialRows(shares) * head_size, plan.tile_rows.value,
            head_size};
  }

  // A block may hold the first piece of one sequence, and a later piece of another.
  __device__ __forceinline__ PartialPlace At(int block, bool first_piece, int row,
                                             int channel) const {
    const unsigned index = (2 * block + first_piece) * tile_rows + row;
    return {outputs + (index * head_size + channel), lses + index};
  }
};

// The query rows of a lane.
struct LaneRows {
  int kv_head, first, count;

  __device__ __forceinline__ LaneRows(const DecodePlan& plan, int lane) {
    kv_head = plan.row_tiles.Quotient(lane);
    first = plan.row_tiles.Remainder(lane) * DecodePlan::kTileRows;
    count = min(plan.rows - first, DecodePlan::kTileRows);
  }
};

template <class T>
struct MergeParams {
  Sharing sharing;
  DecodePlan plan;
  Outputs<T> outputs;
  DecodeWorkspace workspace;
  Divisor row_columns;  // A column is four channels.
};

constexpr int kMergeThreads = 128;

// blockIdx.y is a border between shares. A sequence in many pieces crosses many, and their blocks
// divide its columns, so that several lanes can divide each column's pieces. All that is worked out
// while the decode kernel still runs.
template <class T, int kTileKeys>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKernel(const __grid_constant__ MergeParams<T> params) {
  using Share = DecodeShare<kTileKeys>;
  constexpr int kMostLanes = 8;
  ptx::AllowNextKernel();  // The decode kernel has seen to what this one reads before its wait.
  const DecodePlan& plan = params.plan;
  const Share share(params.sharing, blockIdx.y + 1);
  int border = 0, pieces = 0, lanes = 0;
  if (share.left > 0 && share.first_tile > 0) {
    const int tiles_after =
        Share::TilesOf(params.sharing.sequences.Get(share.sequence)) - share.first_tile;
    border = (share.first_tile - 1) / share.size;  // Among this sequence's.
    pieces = border + 1 + CeilDiv(tiles_after, share.size);
    lanes = min(1 << (31 - __clz(pieces - 1)), kMostLanes);
  }
  const int columns = plan.ShareRows() * params.row_columns.value;
  // Dealt out a warp at a time, since many busy warps on one multiprocessor would queue.
  const int warp = (WarpIndex() * gridDim.x + blockIdx.x) * (pieces - 1) + border;
  if (warp * kWarpSize >= columns * lanes || pieces == 0) {
    if (blockIdx.x == 0 && blockIdx.y == 0) ptx::WaitForPreviousKernel();
    return;
  }

  const int wanted = (warp * kWarpSize + threadIdx.x % kWarpSize) / lanes;
  const int column = min(wanted, columns - 1), share_row = params.row_columns.Quotient(column);
  const int channel = 4 * params.row_columns.Remainder(column);
  const int decode_lane = plan.tile_rows.Quotient(share_row);
  const int row = plan.tile_rows.Remainder(share_row), first_share = blockIdx.y - border;
  const LaneRows rows(plan, decode_lane);
  const bool stores = wanted < columns && row < rows.count && threadIdx.x % lanes == 0;
  const auto target = params.outputs.At(share.sequence, rows.kv_head, rows.first + row, channel);
  const Partial joined = JoinPieces</*in flight=*/5, kMostLanes>(pieces, lanes, [&](int piece) {
    const int block = (first_share + piece) * plan.lanes.value + decode_lane;
    return params.workspace.At(block, piece == 0, row, channel);
  });
  if (stores) joined.Store(target);
}

}  // namespace infiniops::cuda::attention
