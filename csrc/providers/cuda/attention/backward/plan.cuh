// How the work of attention's backward pass is divided, on every GPU.
//
//   key tile   up to 128 keys of one KV head. A block keeps their dk and dv in registers.
//   step       a key tile's work on one tile of queries of one query head. It adds to their dq.
//   split      one of several equal shares of a key tile's steps, which add their dk and dv up.
//   item       what a block takes from the queue: two key tiles, or one split of each.
//
// An item has the p-th key tile of one KV head, whose steps go from the last query down, and then
// the p-th from the end of the next head, whose steps go up. Under a causal mask, all items of a
// sequence are then equally long, and those that run together are always at the same queries. So
// Q, dout and dq pass through the L2 only a few times, however long the sequence is.
//
// With `deterministic`, the additions to a place take turns in the order of their items. A block
// therefore waits only for items that have started.
#pragma once

#include "providers/cuda/attention/backward/workspace.h"
#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::attention::backward {

struct PlanHeader {
  int next_item, items, entries;
  int tail;  // As in PackedSequences.
};

// A sequence that has work. The entries are in the order of the queue.
struct alignas(16) PlanEntry {
  SeenRows rows;
  int sequence, splits, first_item, end_item;
};

static_assert(sizeof(PlanHeader) == WorkspaceLayout::kHeaderBytes &&
              sizeof(PlanEntry) == WorkspaceLayout::kEntryBytes);

struct Range {
  int first, end;

  __device__ __forceinline__ int size() const { return end - first; }
};

// A key tile, or one split of it.
struct KeyTile {
  SeenRows rows;
  int sequence, kv_head;
  int first_key, keys;  // `first_key` counts from that of `rows`.
  // A step's number is query tile * group + head in the group. `stride` leads to the next one.
  int first_step, stride, steps;
  int turn;  // Among the tile's splits.

  __device__ __forceinline__ int FirstKeyRow() const { return rows.first_key + first_key; }
  __device__ __forceinline__ bool IsSplit() const { return abs(stride) > 1; }
};

struct alignas(16) Step {
  // A query sees a key if its number in the step minus the key's in the tile is in this range.
  int least_ahead, most_ahead;
  int position;  // Of the first query, counted from the tile's first key.
  float slope;   // In base 2.
  int first_row, rows, head;
  int turn;  // Among the key tiles that add to these queries.
};

// What the planner writes, and the arithmetic that it shares with those who read it.
struct Plan {
  PlanHeader* header;
  PlanEntry* entries;
  int* splits;      // Of each sequence.
  Scoring scoring;  // In base 2.
  Divisor group, tile_keys, step_rows;
  int kv_heads;
  bool deterministic;

  __device__ __forceinline__ int KeyTiles(const SeenRows& rows) const {
    return tile_keys.Quotient(rows.keys + tile_keys.value - 1);
  }

  // The last of an odd number of KV heads pairs its tiles with each other. Turns would then go back
  // and forth between items, so with `deterministic` each is an item by itself.
  __device__ __forceinline__ int ItemsOfSplit(int tiles) const {
    return kv_heads / 2 * tiles + kv_heads % 2 * (deterministic ? tiles : CeilDiv(tiles, 2));
  }

  // The query tiles that see a key tile. The mask is its own mirror image, from the other end.
  __device__ __forceinline__ Range QueryTiles(const SeenRows& rows, int tile) const {
    const int first_key = tile * tile_keys.value;
    const int last_key = min(first_key + tile_keys.value, rows.keys) - 1;
    const AttentionMask mirrored{scoring.mask.right, scoring.mask.left};
    const int shift = rows.queries - rows.keys;
    return {step_rows.Quotient(mirrored.FirstKey(first_key + shift)),
            step_rows.Quotient(mirrored.EndKey(last_key + shift, rows.queries) - 1) + 1};
  }

  // The first or the second tile of an item. It may have no steps.
  __device__ __forceinline__ KeyTile TileOf(const PlanEntry& entry, int item, bool second) const {
    const int tiles = KeyTiles(entry.rows), items_of_split = ItemsOfSplit(tiles);
    const int split = (item - entry.first_item) / items_of_split;
    const int in_split = item - entry.first_item - split * items_of_split;
    const int pair = in_split / tiles, place = in_split - pair * tiles;
    const bool is_odd_head = 2 * pair + 1 == kv_heads;
    const int tile = second ? tiles - 1 - place : place;
    if (second && is_odd_head && (deterministic || tile == place)) return {};

    // A split has the steps whose number leaves its own as the remainder.
    const Range queries = QueryTiles(entry.rows, tile);
    const int all_steps = queries.size() * group.value, start = queries.first * group.value;
    const int first_split = start % entry.splits;
    const int skipped = split - first_split + (split < first_split ? entry.splits : 0);
    const int steps = CeilDiv(all_steps - skipped, entry.splits);
    const int idle_before = split < first_split ? 0 : min(first_split, entry.splits - all_steps);
    return {entry.rows,
            entry.sequence,
            2 * pair + (second && !is_odd_head),
            tile * tile_keys.value,
            min(tile_keys.value, entry.rows.keys - tile * tile_keys.value),
            start + skipped + (second ? 0 : (steps - 1) * entry.splits),
            second ? entry.splits : -entry.splits,
            steps,
            split - max(idle_before, 0)};
  }

  __device__ __forceinline__ Step StepOf(const KeyTile& tile, int index) const {
    const int number = tile.first_step + index * tile.stride, query_tile = group.Quotient(number);
    const int head = number + (tile.kv_head - query_tile) * group.value;
    const int query = query_tile * step_rows.value;
    const int rows = min(step_rows.value, tile.rows.queries - query);
    const int position = AttentionMask::Position(query, tile.rows.queries, tile.rows.keys);
    const int ahead = position - tile.first_key, span = step_rows.value + tile_keys.value;
    const AttentionMask& mask = scoring.mask;
    const int own = tile_keys.Quotient(tile.first_key);
    return {-ahead - min(mask.right, span - ahead),
            min(mask.left, span + ahead) - ahead,
            ahead,
            scoring.Slope(tile.sequence, head) * kLog2E,
            tile.rows.first_query + query,
            rows,
            head,
            tile.stride < 0
                ? own - tile_keys.Quotient(mask.FirstKey(position))
                : tile_keys.Quotient(mask.EndKey(position + rows - 1, tile.rows.keys) - 1) - own};
  }

  // A whole warp looks for an item's entry, from an earlier one on.
  __device__ __forceinline__ int FindEntry(int item, int entry) const {
    for (const int count = header->entries;; entry += kWarpSize) {
      const int own = entry + threadIdx.x % kWarpSize;
      const unsigned later = __ballot_sync(kFullWarp, own < count && item < entries[own].end_item);
      if (later) return entry + __ffs(later) - 1;
    }
  }
};

}  // namespace infiniops::cuda::attention::backward
