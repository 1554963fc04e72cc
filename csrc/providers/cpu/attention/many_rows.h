// Prefill attention, for many query rows of one KV head.
//
// The SIMD lanes hold rows, and each element of K and V is broadcast. So neither is transposed, and
// the softmax never sums across lanes. A block of keys is converted to float32 once for all of the
// tile's rows.
#pragma once

#include "providers/cpu/attention/bands.h"

namespace infiniops::cpu {

// The kernel for a tile of up to kManyRows rows.
class ManyRows {
 public:
  ManyRows(const AttentionCall& call, const Tile& tile, PartialTile& sums)
      : call_(call),
        tile_(tile),
        sums_(sums),
        width_(call.chunks * kChunkSize),
        bands_(CeilDiv(tile.rows, kLanes)),
        queries_(bands_.size() * width_),
        outs_(bands_.size() * width_),
        block_(call, tile) {
    for (size_t band = 0; band < bands_.size(); ++band) LoadBand(band);
  }

  void Attend(KeyRange range) {
    for (int first = range.first, count; first < range.end; first += count) {
      count = std::min(kBlockKeys, range.end - first);
      if (!block_.Widen(first, count)) return sums_.Poison();
      if (tile_.rows <= kMostRowsToPrefetch)
        block_.Prefetch({first + count, std::min(first + count + kBlockKeys, range.end)});
      ForEachTile<kTileBands>(bands_.size(), [&](int band, auto bands) {
        AttendBlock<bands>(band, {first, first + count});
      });
    }
    for (size_t band = 0; band < bands_.size(); ++band) StoreBand(band);
  }

 private:
  static constexpr int kBlockKeys = KeyBlock::kKeys, kKeyStride = KeyBlock::kStride;
  static constexpr int kMostRowsToPrefetch = 96;  // With more, the arithmetic sets the pace.

  // A band with the state of its online softmax.
  struct Band : RowBand {
    Floats row_max, row_sum;
  };

  void LoadBand(int index) {
    bands_[index] = {RowBand::Of(call_, tile_, index), Splat(-kInfinity), Floats{}};
    block_.ReadBand(index, [&](int row, Chunk* query) {
      call_.LoadQuery(tile_, tile_.first_head, row, query);
    });
    block_.TransposeBand(&queries_[index * width_]);
  }

  void StoreBand(int index) {
    block_.WriteBand(index, &outs_[index * width_], [&](int row, const Chunk* out) {
      sums_.row_max[row] = bands_[index].row_max[row % kLanes];
      sums_.row_sum[row] = bands_[index].row_sum[row % kLanes];
      std::copy_n(out, call_.chunks, &sums_.outs[row * call_.chunks]);
    });
  }

  template <int kBands>
  void AttendBlock(int first_band, KeyRange block) {
    Band* const bands = &bands_[first_band];
    const Band &earliest = bands[0], &latest = bands[kBands - 1];
    const int count = std::min(block.end, latest.end_keys[kLanes - 1]) - block.first;
    if (count <= 0 || earliest.first_keys[0] >= block.end) return;

    Floats scores[kBands * kBlockKeys], carried[kBands];
    for (int key = 0; key < count; key += kScalars) {
      Floats sums[kScalars][kBands] = {};
      AddOuterProducts<kKeyStride, 1>(block_.Key(key), &queries_[first_band * width_], width_,
                                      call_.head_size, sums);
      ForEachSum(sums, [&](Floats sum, int s, int b) { scores[b * kBlockKeys + key + s] = sum; });
    }
    for (int b = 0; b < kBands; ++b)
      carried[b] = UpdateSoftmax(bands[b], block.first, count, scores + b * kBlockKeys);
    for (int channel = 0; channel < call_.head_size; channel += kScalars) {
      Floats* const outs = &outs_[first_band * width_ + channel];
      Floats sums[kScalars][kBands];
      ForEachSum(sums, [&](Floats& sum, int s, int b) { sum = outs[b * width_ + s] * carried[b]; });
      AddOuterProducts<1, kKeyStride>(block_.Value(0) + channel, scores, kBlockKeys, count, sums);
      ForEachSum(sums, [&](Floats sum, int s, int b) { outs[b * width_ + s] = sum; });
    }
  }

  // Inlined, it would slow the calls that have no tree.
  __attribute__((noinline)) void ApplyTree(const Band& band, int first_key, int count,
                                           Floats* scores) const {
    const int row = (&band - bands_.data()) * kLanes;
    for (int i = std::max(call_.FirstTreeKey(tile_) - first_key, 0); i < count; ++i) {
      for (int lane = 0; lane < std::min(kLanes, tile_.rows - row); ++lane) {
        if (call_.TreeHides(tile_, row + lane, first_key + i)) scores[i][lane] = -kInfinity;
      }
    }
  }

  // One step of the online softmax: replaces scores by weights. Returns what the band's earlier
  // sums must be multiplied by.
  Floats UpdateSoftmax(Band& band, int first_key, int count, Floats* scores) const {
    if (!band.SeesAll({first_key, first_key + count}) || call_.scoring.softcap != 0 ||
        call_.scoring.slopes) {
      for (int i = 0; i < count; ++i) {
        scores[i] = call_.Adjust(scores[i], Ints{} + (first_key + i), band.positions,
                                 band.first_keys, band.end_keys, band.slopes);
      }
    }
    if (first_key + count > call_.FirstTreeKey(tile_)) ApplyTree(band, first_key, count, scores);
    // Two chains, since each maximum waits for the one before.
    Floats row_max[2] = {band.row_max, band.row_max};
    for (int i = 0; 2 * i < count; ++i) {
      row_max[0] = Max(row_max[0], scores[i]);
      row_max[1] = Max(row_max[1], scores[count - 1 - i]);
    }
    const Floats before = band.row_max;
    band.row_max = Max(row_max[0], row_max[1]);
    const Floats shift = Shift(band.row_max), carried = Exp(before - shift);
    Floats row_sum = {};
    for (int i = 0; i < count; ++i) row_sum += scores[i] = Exp(scores[i] - shift);
    band.row_sum = band.row_sum * carried + row_sum;
    return carried;
  }

  const AttentionCall& call_;
  const Tile& tile_;
  PartialTile& sums_;
  const int width_;
  std::vector<Band> bands_;
  const Scratch<Floats> queries_;  // By band, then channel.
  std::vector<Floats> outs_;
  KeyBlock block_;
};

}  // namespace infiniops::cpu
