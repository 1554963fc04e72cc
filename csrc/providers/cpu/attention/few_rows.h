// Decode attention. K and V stream from memory, and the SIMD lanes hold a head's channels.
//
// The heads of a cache slot are adjacent in memory, so one tile takes all the KV heads. A block of
// keys is divided into kStreams parts, and one key of each part is read at a time, which keeps
// several memory streams busy. The softmax does not depend on the order of the keys.
#pragma once

#include "providers/cpu/attention/call.h"
#include "providers/cpu/scratch.h"
#include "providers/cpu/simd/products.h"

namespace infiniops::cpu {

// Up to about here, this kernel measured faster than ManyRows, which fills its lanes with rows.
constexpr int kFewRows = 32;

// The kernel for a tile of up to kFewRows rows. `T` is the type of K and V.
template <class T>
class FewRows {
 public:
  FewRows(const AttentionCall& call, const Tile& tile, PartialTile& sums)
      : call_(call),
        tile_(tile),
        sums_(sums),
        queries_(sums.outs.size()),
        scores_(sums.row_sum.size()) {
    for (size_t index = 0; index < sums.row_sum.size(); ++index)
      call.LoadQuery(tile, index / tile.rows, index % tile.rows, &queries_[index * call.chunks]);
    for (size_t i = 0; i < sums.outs.size(); ++i) queries_[i] = InChunkOrder<T>(queries_[i]);
  }

  void Attend(KeyRange range) {
    for (int first = range.first, count; first < range.end; first += count) {
      count = CeilDiv(int64_t{range.end} - first, CeilDiv(int64_t{range.end} - first, kBlockKeys));
      if (!FindBlock(first, count)) return sums_.Poison();
      ForEachStep([&](int place, int head, int index, auto rows) {
        DotStreams<rows>(&queries_[index * call_.chunks], streams_ + place,
                         call_.HeadOffset<T>(/*value=*/false, head), call_.head_size,
                         scores_[index].of_keys + place, kBlockKeys);
      });
      const bool has_tree_keys = first + count > call_.FirstTreeKey(tile_);
      for (size_t index = 0; index < sums_.row_sum.size(); ++index)
        UpdateSoftmax(index, has_tree_keys);
      ForEachStep([&](int place, int head, int index, auto rows) {
        int real = kStreams;  // Skips the padding: 0 times an infinity in V would be NaN.
        while (keys_[place + real - 1] == kNoKey) --real;
        AddWeightedStreams<rows>(scores_[index].of_keys + place, kBlockKeys,
                                 streams_ + places_ + place, real,
                                 call_.HeadOffset<T>(/*value=*/true, head), call_.head_size,
                                 &sums_.outs[index * call_.chunks]);
      });
    }
    for (Chunk& chunk : sums_.outs) chunk = InPlainOrder<T>(chunk);
  }

 private:
  static constexpr int kBlockKeys = 256, kNoKey = -1;

  // One row's scores for a block of keys.
  struct alignas(Floats) Scores {
    float of_keys[kBlockKeys];
  };

  // Looks up the slots of a block of keys, and returns false if a page is out of range. The block
  // is padded with the last key's slot.
  bool FindBlock(int first, int count) {
    const int part = CeilDiv(count, kStreams);
    places_ = part * kStreams;
    for (int place = 0; place < places_; ++place) {
      const int offset = place % kStreams * part + place / kStreams;
      keys_[place] = offset < count ? first + offset : kNoKey;
      const int slot = tile_.sequence->slots.Find(first + std::min(offset, count - 1));
      if (slot == SequenceSlots::kBad) return false;
      for (bool value : {false, true})
        streams_[value * places_ + place].row = call_.KeyOrValue<T>(value, slot, 0);
    }
    for (int i = 0; i < 2 * places_; ++i)
      streams_[i].ahead = AddressOf(streams_[std::min(i + kStreams, 2 * places_ - 1)].row);
    std::fill(keys_ + places_, keys_ + RoundUp(places_, kLanes), kNoKey);
    return true;
  }

  // Calls `body(place, head, index, rows)` for each head's rows, at each step of the streams.
  template <class Body>
  void ForEachStep(Body body) const {
    for (int place = 0; place < places_; place += kStreams) {
      for (int head = 0; head < tile_.heads; ++head) {
        ForEachTile<kMaxDotRows>(tile_.rows, [&](int row, auto rows) {
          body(place, head, head * tile_.rows + row, rows);
        });
      }
    }
  }

  // The keys that the tree mask hides from the row become padding.
  Ints WithoutHidden(Ints keys, int row) const {
    const int first = std::max(call_.FirstTreeKey(tile_), 0);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (keys[lane] >= first && call_.TreeHides(tile_, row, keys[lane])) keys[lane] = kNoKey;
    }
    return keys;
  }

  // One step of the online softmax: replaces a row's scores by weights, and rescales its sums.
  void UpdateSoftmax(int index, bool has_tree_keys) {
    float* const scores = scores_[index].of_keys;
    const int row = index % tile_.rows, padded = RoundUp(places_, kLanes);
    std::fill(scores + places_, scores + padded, 0.0f);
    const auto [first, end] = call_.Visible(tile_, row);
    const Ints position = Ints{} + call_.Position(tile_, row);
    const Floats slope = Splat(call_.Slope(tile_, index / tile_.rows, row));
    const Floats before = Splat(sums_.row_max[index]);
    Floats row_max = before, row_sum = {};
    for (int place = 0; place < padded; place += kLanes) {
      Ints keys;
      std::memcpy(&keys, keys_ + place, sizeof keys);
      if (has_tree_keys) keys = WithoutHidden(keys, row);
      const Floats adjusted =
          call_.Adjust(Load(scores + place), keys, position, Ints{} + first, Ints{} + end, slope);
      Store(scores + place, adjusted);
      row_max = Max(row_max, adjusted);
    }
    sums_.row_max[index] = Reduce(row_max, Max);
    const Floats shift = Shift(Splat(sums_.row_max[index])), carried = Exp(before - shift);
    for (int place = 0; place < padded; place += kLanes) {
      const Floats weights = Exp(Load(scores + place) - shift);
      Store(scores + place, weights);
      row_sum += weights;
    }
    sums_.row_sum[index] = sums_.row_sum[index] * carried[0] + Sum(row_sum);
    for (int i = 0; i < call_.chunks; ++i) sums_.outs[index * call_.chunks + i] *= carried;
  }

  const AttentionCall& call_;
  const Tile& tile_;
  PartialTile& sums_;
  const Scratch<Chunk> queries_;
  const Scratch<Scores> scores_;
  // The block, in the order of reading.
  int places_ = 0, keys_[kBlockKeys];
  Stream<T> streams_[2 * kBlockKeys];  // Its keys, then its values.
};

}  // namespace infiniops::cpu
