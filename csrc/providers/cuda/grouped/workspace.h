// The workspaces of the grouped products. As in plans.h, they depend on shapes alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/indexing.h"

namespace infiniops::cuda::grouped {

// A count, then the tiles. tiles.cuh explains the terms.
struct TableBytes {
  static constexpr int kEntry = 16, kLeastCapacity = 16;

  // A group's last tile may have a single row.
  static int64_t MostTiles(int64_t rows, int64_t groups, int capacity) {
    const int64_t with_rows = std::min(rows, groups);
    return with_rows + (rows - with_rows) / capacity;
  }

  static int64_t Of(int64_t rows, int64_t groups) {
    return kEntry * (1 + MostTiles(rows, groups, kLeastCapacity));
  }
};

// That of fused_experts: the table, each slot's row, and two matrices with a row for each slot.
struct ExpertsWorkspace {
  static constexpr int kMaxExperts = 4096;  // One block counts their slots in shared memory.

  int64_t rows;  // Some are spare, since TMA is slow to fill a box that ends past its tensor.
  int64_t slot_rows_at;
  int64_t sorted_at;  // The tokens in the order of their experts, and later the experts' results.
  int64_t gated_at, bytes;

  ExpertsWorkspace(int64_t slots, int64_t experts, int64_t hidden, int64_t width) {
    constexpr int kSpareRows = 64, kLineBytes = 128, kValueBytes = 2;
    rows = slots + kSpareRows;
    slot_rows_at = TableBytes::Of(slots, experts);
    sorted_at = RoundUp<int64_t>(slot_rows_at + slots * sizeof(int32_t), kLineBytes);
    gated_at = RoundUp(sorted_at + rows * hidden * kValueBytes, kLineBytes);
    bytes = gated_at + rows * width * kValueBytes;
  }
};

}  // namespace infiniops::cuda::grouped
