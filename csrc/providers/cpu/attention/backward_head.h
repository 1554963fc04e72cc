// Sums `dk` and `dv` over the tiles of a KV head, in one order on any number of threads.
//
// The tiles take turns at each block of keys: a tile adds to a block once the tile before it has.
// They all go through the blocks in rising order, so they run side by side, one block apart.
#pragma once

#include <atomic>
#include <mutex>

#include "providers/cpu/attention/backward_tile.h"
#include "providers/cpu/wait.h"

namespace infiniops::cpu {

// The backward pass for one KV head of a sequence that has only seen rows.
class BackwardHead {
 public:
  BackwardHead(const BackwardCall& call, const AttentionSequence& sequence, int kv_head)
      : call_(call),
        sequence_(sequence),
        kv_head_(kv_head),
        rows_(sequence.queries * call.group),
        vectors_(CeilDiv(call.head_size, kLanes)),
        kept_blocks_(rows_ <= kManyRows ? 1 : (sequence.keys - 1) / kKeys + 1),
        next_blocks_(CeilDiv(rows_, kManyRows)),
        unfinished_(tiles()) {}

  int tiles() const { return next_blocks_.size(); }

  int64_t cost() const {
    return int64_t{sequence_.keys} * std::min(rows_, kManyRows) * call_.head_size;
  }

  // The tiles before this one must have been started, or be about to be. Once `abandoned` is set,
  // it no longer waits for them.
  void Run(int index, const std::atomic<bool>& abandoned) {
    const Tile tile = TileAt(index);
    const BlockRange blocks = BlocksOf(index);
    const int first_shared = index > 0 ? BlocksOf(index - 1).first : blocks.end;
    const int first_final = index + 1 < tiles() ? BlocksOf(index + 1).end : blocks.first;
    Floats* const totals = Totals();
    BackwardTile kernel(call_, tile);
    for (int block = blocks.first; block < blocks.end; ++block) {
      const KeyRange keys = KeysOf(block);
      if (block + 1 < blocks.end) kernel.Prefetch(KeysOf(block + 1));
      kernel.Differentiate(keys);
      if (block >= first_shared) {
        WaitUntil([&] { return next_blocks_[index - 1] > block || abandoned; });
        if (abandoned) return;
      }
      for (bool value : {false, true}) {
        Floats* const sums =
            totals + (2 * int64_t{block % kept_blocks_} + value) * kKeys * vectors_;
        kernel.AddDkOrDv(value, /*is_first=*/block < first_shared, vectors_, sums);
        if (block < first_final) continue;
        for (int key = keys.first; key < keys.end; ++key)
          call_.StoreDkOrDv(value, tile, key, sums + (key - keys.first) * vectors_);
      }
      next_blocks_[index].store(block + 1, std::memory_order_release);
    }
    kernel.StoreDq();
    if (--unfinished_ == 0) totals_.reset();
  }

 private:
  static constexpr int kKeys = KeyBlock::kKeys;

  // The blocks of keys from `first` up to `end`.
  struct BlockRange {
    int first, end;
  };

  // The last rows come first, since under a causal mask they take longest. So neither end of a
  // tile's blocks lies past that of the tile before it.
  Tile TileAt(int index) const {
    const int end = rows_ - index * kManyRows, count = std::min(end, kManyRows);
    return {&sequence_, end - count, count, kv_head_, 1};
  }

  BlockRange BlocksOf(int index) const {
    const Tile tile = TileAt(index);
    const auto [first, end] = call_.Visible(tile, 0, tile.rows);
    return {first / kKeys, (end - 1) / kKeys + 1};
  }

  KeyRange KeysOf(int block) const {
    return {block * kKeys, block * kKeys + std::min(kKeys, sequence_.keys - block * kKeys)};
  }

  // Only the heads that are being worked on hold memory.
  Floats* Totals() {
    const std::lock_guard lock(allocating_);
    if (!totals_) totals_.reset(new Floats[2 * int64_t{kept_blocks_} * kKeys * vectors_]);
    return totals_.get();
  }

  const BackwardCall& call_;
  const AttentionSequence sequence_;
  const int kv_head_, rows_, vectors_;
  const int kept_blocks_;  // A lone tile is done with each block before it starts the next.
  std::vector<std::atomic<int>> next_blocks_;  // Each tile has added to its blocks below this one.
  std::atomic<int> unfinished_;
  std::mutex allocating_;
  std::unique_ptr<Floats[]> totals_;  // For each block, `dk` and then `dv`.
};

}  // namespace infiniops::cpu
