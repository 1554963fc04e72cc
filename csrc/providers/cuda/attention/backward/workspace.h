// The workspace of attention's backward pass. As in plans.h, it depends on shapes alone.
#pragma once

#include <cstdint>

#include "common/indexing.h"

namespace infiniops::cuda::attention::backward {

// Where each part starts, in bytes. plan.cuh and row_sums.cuh say what they hold.
struct WorkspaceLayout {
  static constexpr int kHeaderBytes = 16, kEntryBytes = 32;
  static constexpr int kChunkChannels = 16, kTurnsPerRow = 2;

  int64_t entries, splits, lses, deltas, dq, dk, dv, query_turns, key_turns, bytes = kHeaderBytes;

  WorkspaceLayout(int64_t batch, int64_t queries, int64_t heads, int64_t keys, int64_t kv_heads,
                  int64_t head_size, bool deterministic) {
    const int64_t query_rows = queries * heads, key_rows = keys * kv_heads;
    const int64_t row_bytes = RoundUp(head_size, kChunkChannels) * sizeof(float);
    const int64_t turn_bytes = deterministic ? kTurnsPerRow * sizeof(int) : 0;
    entries = Take(batch * kEntryBytes);
    splits = Take(batch * sizeof(int));
    lses = Take(query_rows * sizeof(float));
    deltas = Take(query_rows * sizeof(float));
    dq = Take(query_rows * row_bytes);
    dk = Take(key_rows * row_bytes);
    dv = Take(key_rows * row_bytes);
    query_turns = Take(query_rows * turn_bytes);
    key_turns = Take(key_rows * turn_bytes);
  }

 private:
  int64_t Take(int64_t size) {
    constexpr int kLineBytes = 128;
    const int64_t start = RoundUp(bytes, kLineBytes);
    bytes = start + size;
    return start;
  }
};

}  // namespace infiniops::cuda::attention::backward
