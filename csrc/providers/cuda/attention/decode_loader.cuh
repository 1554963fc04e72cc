// The producer side of decode attention. decode.cuh explains the terms.
#pragma once

#include "providers/cuda/attention/decode_params.cuh"

namespace infiniops::cuda::attention {

// The loader of one warp, which copies that warp's part of each tile of K and V to shared memory
// with cp.async. It runs ahead of the warp's arithmetic, and continues into the next sequence, so
// the loads never pause.
template <class T, class Tile>
class DecodeLoader {
  using Cache = typename Tile::Cache;
  using Shared = typename Tile::Shared;
  using Params = DecodeParams<T, Cache>;
  static constexpr int kWarpKeys = Tile::kWarpKeys;
  static constexpr int kSectorChannels = 32 / sizeof(T), kRowSectors = Tile::kDim / kSectorChannels;

 public:
  __device__ __forceinline__ DecodeLoader(const Params& params, const typename Tile::Shard& shard,
                                          const QueryTile& rows, int layer)
      : params_(params),
        rows_(rows),
        layer_(layer),
        k_(params.caches.k, layer, rows.kv_head),
        v_(params.caches.v, layer, rows.kv_head),
        shard_(shard) {
    Advance();
  }

  // Starts to copy the next keys, then their values, as one group of copies. It leaves the rows of
  // new tokens to AppendNewTokens. Returns whether this lane met a page out of range.
  __device__ __forceinline__ bool Fill(Shared keys) {
    if (tiles_ <= 0) {
      ptx::CommitCopies();
      return false;
    }
    const TileCursor at = cursor_;
    const int lane_key = at.LaneKey(), slot = Slots().Slot(lane_key, page_);
    // The next page lookup goes first, or it would wait several microseconds behind these copies.
    Advance();
    const bool is_read = lane_key < at.keys && slot != SequenceSlots::kBad;
    // A wide tile's warps read all of a tile of keys, so the parts past the end must be zeros.
    if (Tile::kIsWide || at.key < at.keys) {
      const bool is_new = is_read && lane_key >= at.cached_keys;
      const int source = is_read ? slot : SequenceSlots::kBad;
      FillKeysAndValues<kWarpKeys, /*may leave=*/true>(
          keys, keys.Skip(Tile::kRingKeys), k_, v_, is_new ? kLeaveRow : source, params_.head_size);
    }
    ptx::CommitCopies();
    return lane_key < at.keys && !is_read;
  }

  __device__ __forceinline__ void NoteWait() {
    if (!has_waited_ && !params_.prefetches_queries && tiles_ > 0) PrefetchQueries();
    has_waited_ = true;
  }

 private:
  // The position of this warp's part of a tile.
  struct TileCursor {
    int key, sequence, keys, cached_keys;

    __device__ __forceinline__ int LaneKey() const { return key + threadIdx.x % kWarpKeys; }
  };

  __device__ __forceinline__ SequenceSlots Slots() const {
    return params_.sharding.sequences.table.Row(cursor_.sequence, first_slot_);
  }

  // Looks up the next tile's pages, a whole tile before they are needed.
  __device__ __forceinline__ void Advance() {
    cursor_.key += Tile::kKeys;
    const bool begins_split = --tiles_ <= 0 && shard_.left > 0;
    if (tiles_ <= 0) cursor_ = {};
    if (begins_split) {
      const DecodeSplit split = shard_.Take(params_.sharding.sequences, layer_);
      cursor_ = {Uniform(split.first_key + threadIdx.x / kWarpSize * kWarpKeys), split.index,
                 split.sequence.keys, split.sequence.cached_keys};
      tiles_ = split.tiles, first_slot_ = split.sequence.first_slot;
    }
    page_ = Slots().Page(cursor_.LaneKey(), cursor_.LaneKey() < cursor_.keys);
    if (begins_split && (params_.prefetches_queries || has_waited_)) PrefetchQueries();
  }

  // Requested any later, the queries would wait behind all the keys that are in flight.
  __device__ __forceinline__ void PrefetchQueries() {
    if constexpr (Tile::kIsWide) {
#pragma unroll 1
      for (unsigned sector = threadIdx.x; sector < rows_.count * kRowSectors;
           sector += Tile::kThreads) {
        const int row = rows_.first + sector / kRowSectors;
        const int channel = sector % kRowSectors * kSectorChannels;
        if (channel < params_.head_size)
          ptx::PrefetchToL1(params_.q.At(cursor_.sequence, rows_.kv_head, row) + channel);
      }
      const auto& folded = params_.folded;
      if (folded.positions && threadIdx.x < folded.tokens) {
        const int token = cursor_.sequence * folded.tokens + threadIdx.x;
        ptx::PrefetchToL1(folded.positions + int64_t{token} * folded.position_stride);
      }
    } else {
      PrefetchThroughSink();
    }
  }

  // The faster way, which needs shared memory. The first new key and value follow the queries as
  // two more rows.
  __device__ __forceinline__ void PrefetchThroughSink() {
    sink_ = sink_ + 1 == Tile::kSinks ? 0 : sink_ + 1;
    const uint32_t sink =
        ptx::SharedAddress(ptx::DynamicShared()) + Tile::kSinksAt + sink_ * Tile::kSinkBytes;
#pragma unroll
    for (int first = 0; first < Tile::kPrefetchedSectors; first += Tile::kThreads) {
      const unsigned sector = first + threadIdx.x;
      const int row = sector / kRowSectors, channel = sector % kRowSectors * kSectorChannels;
      const SlotArray<T>& added = row == rows_.count ? params_.caches.new_k : params_.caches.new_v;
      if (row >= rows_.count + 2 * (added.data != nullptr) || channel >= params_.head_size)
        continue;
      const T* const head = row < rows_.count
                                ? params_.q.At(cursor_.sequence, rows_.kv_head, rows_.first + row)
                                : added.At(cursor_.sequence, 0, rows_.kv_head);
      ptx::PrefetchToL1(head + channel, sink + 4 * sector);
    }
  }

  const Params& params_;
  const QueryTile rows_;
  const int layer_;
  const HeadSlots<Cache> k_, v_;
  typename Tile::Shard shard_;

  // The next tile, and its split.
  TileCursor cursor_ = {};
  int tiles_ = 0, first_slot_ = 0;
  unsigned page_;
  int sink_ = 0;
  bool has_waited_ = false;
};

}  // namespace infiniops::cuda::attention
