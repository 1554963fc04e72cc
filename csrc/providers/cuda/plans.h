// The launch choices that the lowering must know too. They are functions of shapes alone, because
// a program can be lowered on a machine that has no GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/indexing.h"

namespace infiniops::cuda {

// gemm's streaming kernel takes this many rows, one tensor-core tile.
constexpr int kGemmMaxRows = 16;

struct ArgmaxCandidate {
  int64_t index;
  int32_t rank;
};

// How many blocks share one row: enough to fill a GPU, while each has 4,096 values to read.
inline int ArgmaxSplits(int64_t rows, int64_t length) {
  constexpr int64_t kBlocksWanted = 1024, kLeastValues = 4096;
  return std::max<int64_t>(
      1, std::min(kBlocksWanted / std::max<int64_t>(rows, 1), length / kLeastValues));
}

inline int64_t ArgmaxWorkspaceBytes(int64_t rows, int64_t length) {
  const int splits = ArgmaxSplits(rows, length);
  return splits == 1 ? 0 : rows * splits * sizeof(ArgmaxCandidate);
}

// How decode attention cuts up a call. attention/decode.cuh explains the terms.
struct DecodePlan {
  static constexpr int kTileRows = 16;
  // Two blocks on each of up to 256 multiprocessors. It bounds the workspace, whatever the table.
  static constexpr int kMaxBlocks = 512;

  int rows = 0;       // Query rows of one KV head in one sequence: tokens times the group.
  int tile_rows = 0;  // Rows of the fullest row tile.
  Divisor row_tiles;  // Of one KV head.
  Divisor lanes;      // Row tiles of all KV heads.

  DecodePlan(int64_t queries, int64_t heads, int64_t kv_heads)
      : rows(queries * (heads / kv_heads)),
        tile_rows(std::min(rows, kTileRows)),
        row_tiles(Divisor::Of(CeilDiv(rows, kTileRows))),
        lanes(Divisor::Of(kv_heads * row_tiles.value)) {}

  // As many as fill the GPU once, but at most `limit`, unless that is 0.
  int Shares(int resident_blocks, int64_t limit = 0) const {
    const int wave = std::max(1, std::min(resident_blocks, kMaxBlocks) / std::max(lanes.value, 1));
    return limit == 0 ? wave : std::min<int64_t>(wave, limit);
  }

  // A share's first and last sequence may be partial.
  int64_t PartialRows(int shares) const { return int64_t{2} * shares * lanes.value * tile_rows; }
};

// Partial outputs, their log-sum-exps, then two integers a share.
inline int64_t DecodeWorkspaceBytes(int64_t queries, int64_t heads, int64_t kv_heads,
                                    int64_t head_size) {
  if (kv_heads <= 0) return 0;
  const DecodePlan plan(queries, heads, kv_heads);
  const int shares = plan.Shares(DecodePlan::kMaxBlocks);
  return shares == 1 ? 0 : 4 * (plan.PartialRows(shares) * (head_size + 1) + 2 * shares);
}

}  // namespace infiniops::cuda
