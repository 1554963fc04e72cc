// The launch choices that the lowering must know too. They are functions of shapes alone, because
// a program can be lowered on a machine that has no GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/indexing.h"
#include "ops/sample.h"

namespace infiniops::cuda {

// Up to this many rows, a gemm's time is that of reading its weights.
constexpr int kGemmFewRows = 64;

// Whether Hopper runs a gemm on its kernel for many rows. That kernel also wins at 33 to 64 rows,
// if there are enough columns for its wider tiles to fill the GPU, and it can store whole packets.
inline bool HasManyRows(int64_t rows, int64_t width) {
  constexpr int64_t kManyColumns = 4096, kPacketColumns = 8;
  const bool suits_fewer = width >= kManyColumns && width % kPacketColumns == 0;
  return rows > (suits_fewer ? kGemmFewRows / 2 : kGemmFewRows);
}

// The workspace of that kernel: a flag for each block, then a tile of partial sums
// for each. gemm/many_rows/schedule.cuh explains the terms.
struct ManyRowsWorkspace {
  static constexpr int kMaxBlocks = 144;  // No Hopper GPU has more SMs.
  static constexpr int kMaxTileRows = 256, kTileRowsStep = 16, kTileColumns = 128;
  static constexpr int kFlagBytes = 128;  // A cache line, so that polling one slows no other.

  static int64_t Bytes(int64_t rows, int64_t width) {
    return HasManyRows(rows, width) ? BytesForTiles(RoundUp(rows, kTileRowsStep)) : 0;
  }

  static int64_t BytesForTiles(int64_t most_rows) {
    const int64_t tile_rows = std::min<int64_t>(most_rows, kMaxTileRows);
    return kMaxBlocks * (kFlagBytes + tile_rows * kTileColumns * sizeof(float));
  }
};

// The workspace of a quantised gemm on that kernel. If the activations are rounded to fp8, their
// scales and then they follow the partial sums.
struct QuantizedWorkspace {
  static constexpr int kTileRowsStep = 64;  // No format has fewer heights of tile.
  // Up to this many rows, the weights set the pace, and another kernel runs.
  static constexpr int kFewRows = 32;

  int64_t scales_at, rounded_at, bytes;

  QuantizedWorkspace(int64_t rows, int64_t size_k, bool may_round) {
    scales_at = ManyRowsWorkspace::BytesForTiles(RoundUp(rows, kTileRowsStep));
    // The last tiles read scales past the last row.
    const int64_t scales = RoundUp(rows, kTileRowsStep) + 2 * ManyRowsWorkspace::kMaxTileRows;
    rounded_at = scales_at + scales * sizeof(float);
    bytes = rows <= kFewRows ? 0 : may_round ? rounded_at + rows * size_k : scales_at;
  }
};

// The best element of a part of a row.
struct ArgmaxCandidate {
  int64_t index;
  int32_t rank;
  float mass;  // The sum of exp(value - best value) over that part.
};

// How many blocks a row is split over: enough to fill a GPU, while each has 4,096 values to read.
inline int ArgmaxSplits(int64_t rows, int64_t length) {
  constexpr int64_t kBlocksWanted = 1024, kMinValues = 4096;
  return std::max<int64_t>(
      1, std::min(kBlocksWanted / std::max<int64_t>(rows, 1), length / kMinValues));
}

inline int64_t ArgmaxWorkspaceBytes(int64_t rows, int64_t length) {
  const int splits = ArgmaxSplits(rows, length);
  return splits == 1 ? 0 : rows * splits * sizeof(ArgmaxCandidate);
}

constexpr int kSampleSummaryBytes = 16;

// A summary of each chunk.
inline int64_t SampleWorkspaceBytes(int64_t rows, int64_t vocabulary) {
  return rows * CeilDiv(vocabulary, Sample::kChunk) * kSampleSummaryBytes;
}

inline int64_t GroupSize(int64_t heads, int64_t kv_heads) {
  return kv_heads > 0 ? heads / kv_heads : 0;
}

// The division of a decode attention call into query tiles and shards. attention/decode.cuh
// explains the terms.
struct DecodePlan {
  static constexpr int kNarrowRows = 16, kWideRows = 64;  // The most in each kind of query tile.
  // Two blocks on each of up to 256 SMs. It bounds the workspace, whatever the block table's size.
  static constexpr int kMaxBlocks = 512;

  int rows = 0;         // Query rows of one KV head in one sequence: tokens times the group.
  Divisor tile_rows;    // Rows of the fullest row tile.
  Divisor row_tiles;    // Of one KV head.
  Divisor query_tiles;  // Row tiles of all KV heads.

  DecodePlan(int64_t queries, int64_t heads, int64_t kv_heads)
      : rows(queries * GroupSize(heads, kv_heads)),
        tile_rows(Divisor::Of(std::min(rows, kWideRows))),
        row_tiles(Divisor::Of(CeilDiv(rows, kWideRows))),
        query_tiles(Divisor::Of(kv_heads * row_tiles.value)) {}

  // As many shards as fill the GPU in one wave, but at most `limit`, unless that is 0.
  int Shards(int resident_blocks, int64_t limit = 0) const {
    const int wave =
        std::max(1, std::min(resident_blocks, kMaxBlocks) / std::max(query_tiles.value, 1));
    return limit == 0 ? wave : std::min<int64_t>(wave, limit);
  }

  INFINIOPS_HOST_DEVICE int ShardRows() const { return query_tiles.value * tile_rows.value; }

  // A shard's first and last sequence may be partial.
  int64_t PartialRows(int shards) const { return int64_t{2} * shards * ShardRows(); }

  // Partial outputs, then their log-sum-exps.
  int64_t WorkspaceBytes(int64_t head_size) const {
    const int shards = Shards(kMaxBlocks);
    return shards == 1 ? 0 : 4 * PartialRows(shards) * (head_size + 1);
  }
};

// Upper bounds on the tasks and partial results of Hopper's attention kernel.
// attention/hopper/kernel.cuh explains the terms.
struct TaskBounds {
  static constexpr int kTaskBytes = 48, kHeaderBytes = 16;
  // Partial results of all heads: about four for each SM.
  static constexpr int kMaxPartials = 512;
  // Fewer keys take less time than a merge does.
  static constexpr int kMinKeysToSplit = 1024, kMinSplitKeys = 256;

  static constexpr int TileRows(int64_t head_size) { return head_size <= 64 ? 192 : 128; }

  int64_t tiles = 0;     // Of one KV head.
  int partials = 0;      // Of one KV head. 0 if no tile is ever split.
  int partial_rows = 0;  // Rows of the fullest tile.
  int64_t kv_heads, head_size;

  // `rows` are those of the sequence that has most.
  TaskBounds(int64_t tiles, int64_t rows, int64_t keys, int64_t kv_heads, int64_t head_size)
      : tiles(tiles), kv_heads(kv_heads), head_size(head_size) {
    if (keys < kMinKeysToSplit || kv_heads <= 0) return;
    partials = std::min(kMaxPartials / kv_heads, 2 * tiles * CeilDiv(keys, kMinSplitKeys));
    partial_rows = std::min<int64_t>(rows, TileRows(head_size));
  }

  // Every sequence has a spare tile, and so have the rows after the last.
  static TaskBounds OfPacked(int64_t batch, int64_t tokens, int64_t max_queries, int64_t max_keys,
                             int64_t heads, int64_t kv_heads, int64_t head_size) {
    const int64_t group = GroupSize(heads, kv_heads);
    const int64_t tiles = tokens * group / TileRows(head_size) + batch + 1;
    const int64_t rows = std::clamp<int64_t>(max_queries, 0, tokens) * group;
    // With many tiles of one sequence, or of equal whole prompts, no tile is worth splitting.
    const bool even =
        batch == 1 || (tokens == batch * std::min(max_queries, tokens) && max_keys == max_queries);
    const bool fills = even && batch * (rows / TileRows(head_size)) * kv_heads >= kMaxPartials / 2;
    return {tiles, rows, fills ? 0 : std::min<int64_t>(max_keys, INT32_MAX), kv_heads, head_size};
  }

  static TaskBounds OfCached(int64_t batch, int64_t queries, int64_t max_keys, int64_t heads,
                             int64_t kv_heads, int64_t head_size) {
    const int64_t rows = queries * GroupSize(heads, kv_heads);
    return {batch * CeilDiv(rows, TileRows(head_size)), rows, max_keys, kv_heads, head_size};
  }

  int64_t PartialRows() const { return partials * kv_heads * partial_rows; }

  // A header, the tasks, the split tiles, partial outputs, then their log-sum-exps.
  int64_t WorkspaceBytes() const {
    return RoundUp(
        kHeaderBytes + kTaskBytes * (tiles + 2 * partials) + 4 * PartialRows() * (head_size + 1),
        16);
  }
};

// The choice of kernel for a call of flash_attn_with_kvcache, and a workspace size that is enough
// for either kernel.
struct KvcachePlan {
  DecodePlan decode;
  TaskBounds tasks;
  // Whether Hopper's attention may take the call. For fewer rows, decode is always faster.
  bool has_many_rows;
  int64_t rotated_query_bytes;  // They follow the tasks' part of the workspace.

  KvcachePlan(int64_t batch, int64_t queries, int64_t heads, int64_t kv_heads, int64_t head_size,
              int64_t capacity, bool rotary)
      : decode(queries, heads, kv_heads),
        tasks(TaskBounds::OfCached(batch, queries, capacity, heads, kv_heads, head_size)),
        has_many_rows(decode.rows > DecodePlan::kNarrowRows),
        rotated_query_bytes(rotary ? 2 * batch * queries * heads * head_size : 0) {}

  int64_t WorkspaceBytes() const {
    return std::max(decode.WorkspaceBytes(tasks.head_size),
                    has_many_rows ? tasks.WorkspaceBytes() + rotated_query_bytes : 0);
  }
};

}  // namespace infiniops::cuda
