// Cuts a batch's real keys into even shares, on the device.
#pragma once

#include "providers/cuda/launch.cuh"

namespace infiniops::cuda::attention {

// The tiles of all sequences are laid end to end, and each share takes `size` of them.
template <int kTileKeys>
struct DecodeShare {
  // A smaller share would not pay for its part in the merge.
  static constexpr int kLeastTiles = 2;
  // Starting a piece takes about as long as reading this many tiles.
  static constexpr int kPieceTiles = 2;

  int64_t size;
  int64_t tiles;   // In this share. Not positive if the work ran out before it.
  int sequence;    // Where it starts,
  int first_tile;  // and how far into that sequence.

  // Even an empty sequence has a tile, so that someone writes its output.
  static __device__ __forceinline__ int TilesOf(const CachedSequences::Sequence& sequence) {
    return max(1, CeilDiv(sequence.keys - sequence.first_key, kTileKeys));
  }

  // Every warp does the same search, so that none waits for another.
  __device__ __forceinline__ DecodeShare(const CachedSequences& sequences, int share, int shares,
                                         bool may_split) {
    if (!may_split) {
      TakeWhole(sequences, share);
      return;
    }
    const int lane = threadIdx.x % kWarpSize;
    // A lane takes a run of sequences, so one scan of the warp serves a batch of any size.
    const int run = CeilDiv(sequences.batch, kWarpSize);
    const int run_end = min((lane + 1) * run, sequences.batch);
    int64_t own = 0;
    int longest = 0;
#pragma unroll 4
    for (int i = lane * run; i < run_end; ++i) {
      const int count = TilesOf(sequences.Get(i));
      own += count;
      longest = max(longest, count);
    }
    int64_t through = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int64_t below = __shfl_up_sync(kFullWarp, through, step);
      if (lane >= step) through += below;
    }
    const int64_t total = __shfl_sync(kFullWarp, through, kWarpSize - 1);
    size = max(CeilDiv(total, shares), int64_t{kLeastTiles});
    // Where cutting would save less than it costs, each share is one whole sequence.
    if (sequences.batch <= shares && __reduce_max_sync(kFullWarp, longest) <= size + kPieceTiles) {
      TakeWhole(sequences, share);
      return;
    }
    const int64_t start = share * size;
    tiles = min(size, total - start);
    sequence = first_tile = 0;
    if (tiles <= 0) return;

    const int owner = __popc(__ballot_sync(kFullWarp, through <= start));
    int64_t skip = start - __shfl_sync(kFullWarp, through - own, owner);
    for (sequence = owner * run; skip >= TilesOf(sequences.Get(sequence)); ++sequence) {
      skip -= TilesOf(sequences.Get(sequence));
    }
    first_tile = static_cast<int>(skip);
  }

 private:
  __device__ __forceinline__ void TakeWhole(const CachedSequences& sequences, int share) {
    size = tiles = share < sequences.batch ? TilesOf(sequences.Get(share)) : 0;
    sequence = share;
    first_tile = 0;
  }
};

}  // namespace infiniops::cuda::attention
