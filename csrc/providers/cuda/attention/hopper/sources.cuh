// Which sequence a tile belongs to, in each of the two operators.
#pragma once

#include "providers/cuda/launch.cuh"

namespace infiniops::cuda::attention::hopper {

// The sequence that a tile belongs to.
struct TileOwner {
  SequenceKind kind;
  int sequence;
  int first_query, queries, keys, first_slot;
  int tile;  // Within the sequence. It may be past the last.
};

// The sequences of flash_attn_varlen_func. The `tail` of `Find` is the first sequence that
// `HasInvalidBounds`, or the batch size if there is none.
struct PackedSource {
  PackedSequences sequences;
  Divisor tile_rows;
  int group;

  __device__ __forceinline__ bool HasInvalidBounds(int sequence) const {
    return !sequences.HasValidBounds(sequence);
  }

  __device__ __forceinline__ TileOwner Find(int tile, int tail) const {
    int low = 0;
    for (int high = tail; low < high;) {
      const int middle = high - (high - low) / 2;
      if (FirstTile(middle) <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const auto found = sequences.Get(low, tail);
    return {found.kind,           low,        found.first_query,
            found.queries,        found.keys, found.slots.first_slot,
            tile - FirstTile(low)};
  }

 private:
  // Each sequence gets one spare tile, which saves a prefix sum.
  __device__ __forceinline__ int FirstTile(int sequence) const {
    return tile_rows.Quotient(sequences.FirstQuery(sequence) * group) + sequence;
  }
};

// The sequences of flash_attn_with_kvcache, with the same interface.
struct CachedSource {
  CachedSequences sequences;
  Divisor sequence_tiles;

  __device__ __forceinline__ bool HasInvalidBounds(int) const { return false; }

  __device__ __forceinline__ TileOwner Find(int tile, int) const {
    const int index = sequence_tiles.Quotient(tile);
    const auto found = sequences.Get(index);
    return {found.kind,
            index,
            0,
            sequences.queries,
            found.keys,
            sequences.Slots(index, found).first_slot,
            sequence_tiles.Remainder(tile)};
  }
};

}  // namespace infiniops::cuda::attention::hopper
