// Divides the keys that a batch attends to into equal shards, on the device. decode.cuh explains
// the terms.
#pragma once

#include "providers/cuda/launch.cuh"

namespace infiniops::cuda::attention {

// What the host decides about the shards, without knowing the lengths.
struct KeySharding {
  CachedSequences sequences;
  Divisor shards;
  int sequences_per_shard;  // If none is split.
  bool may_split;           // If so, all tiles together fit an int.
  // Whether to split even a very small batch. That pays when the blocks have started early, since
  // each then has loaded all its keys by the time that the queries arrive.
  bool splits_freely;
};

// The keys of one sequence that lie in one shard.
struct DecodeSplit {
  int index;  // Of its sequence.
  CachedSequences::Lengths sequence;
  int first_key, tiles;
  bool is_first, is_whole;
};

// One block's part of the batch's keys. The key tiles of all sequences are laid end to end, and
// each shard takes `size` of them.
template <int kTileKeys>
struct DecodeShard {
  // A smaller shard would save less time than merging it takes.
  static constexpr int kMinTiles = 2;
  // Starting and merging a split take about as long as reading this many tiles.
  static constexpr int kSplitOverheadTiles = 2;

  static constexpr int kWhole = -1;

  int size;        // kWhole if shards have whole sequences.
  int left;        // Tiles, or whole sequences. Not positive if the work ran out before this shard.
  int sequence;    // Where they start,
  int first_tile;  // and how far into that sequence.

  // Even an empty sequence has a tile, so that someone writes its output.
  static __device__ __forceinline__ int TilesOf(const CachedSequences::Lengths& sequence) {
    return (max(sequence.keys - sequence.first_key, 1) - 1u) / kTileKeys + 1;
  }

  // Every warp does the same search, so that none waits for another.
  __device__ __forceinline__ DecodeShard(const KeySharding& sharding, int shard) {
    const CachedSequences& sequences = sharding.sequences;
    // Whole sequences, unless the search finds better.
    sequence = shard * sharding.sequences_per_shard, first_tile = 0;
    size = kWhole, left = min(sequences.batch - sequence, sharding.sequences_per_shard);
    if (!sharding.may_split) return;

    // A lane takes `run` consecutive sequences, so one scan of the warp serves a batch of any size.
    const int lane = threadIdx.x % kWarpSize;
    const int run = (sequences.batch - 1u) / kWarpSize + 1;
    const auto tiles_of = [&](int index) {
      return (index < sequences.batch) * TilesOf(sequences.Get(min(index, sequences.batch - 1)));
    };
    int own = 0, longest = 0;
    const auto count = [&](int i) {
      const int tiles = (i < run) * tiles_of(lane * run + i);
      own += tiles;
      longest = max(longest, tiles);
    };
    if (run == 1) {
      count(0);
    } else {
#pragma unroll 1
      for (int i = 0; i < run; i += 4) count(i), count(i + 1), count(i + 2), count(i + 3);
    }
    const int total = __reduce_add_sync(kFullWarp, own);
    const int even =
        max(sharding.shards.Quotient(total - 1) + 1, sharding.splits_freely ? 1 : kMinTiles);
    // Where splitting would save less than it costs, shards have whole sequences.
    longest = __reduce_max_sync(kFullWarp, longest);
    const int each = sharding.sequences_per_shard;
    if (int64_t{longest} * each <= even + even / 16 + !sharding.splits_freely * kSplitOverheadTiles)
      return;
    size = even;
    first_tile = shard * size;
    left = min(size, total - first_tile);
    if (left <= 0) return;

    // Skips the leading lanes whose `count` of tiles lies wholly before the shard.
    const auto skip = [&](int count) {
      const bool passed = WarpPrefixSum(count) <= first_tile;
      first_tile -= __reduce_add_sync(kFullWarp, passed ? count : 0);
      return __popc(__ballot_sync(kFullWarp, passed));
    };
    sequence = skip(own) * run;
#pragma unroll 1
    for (int skipped = kWarpSize; run > 1 && skipped == kWarpSize; sequence += skipped) {
      skipped = skip(tiles_of(sequence + lane));
    }
  }

  // Takes the next split off the shard, which must have tiles left.
  __device__ __forceinline__ DecodeSplit Take(const CachedSequences& sequences, int layer) {
    DecodeSplit split{sequence, sequences.Get(sequence)};
    const int all_tiles = TilesOf(split.sequence);
    split.first_key = split.sequence.first_key + first_tile * kTileKeys;
    split.tiles = size == kWhole ? all_tiles : min(all_tiles - first_tile, left);
    split.is_first = first_tile == 0;
    split.is_whole = split.tiles == all_tiles;
    if (layer == LayerIndex::kBad && split.sequence.kind == SequenceKind::kNormal) {
      split.sequence = {SequenceKind::kBad};
    }
    left -= size == kWhole ? 1 : split.tiles;
    ++sequence, first_tile = 0;
    return split;
  }
};

}  // namespace infiniops::cuda::attention
