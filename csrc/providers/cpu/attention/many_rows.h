// Prefill attention, for many query rows of one KV head.
//
// The SIMD lanes hold rows, and each element of K and V is broadcast. So neither is transposed, and
// the softmax never sums across lanes. A block of keys is converted to float32 once for all of the
// tile's rows.
#pragma once

#include "providers/cpu/attention/call.h"
#include "providers/cpu/scratch.h"
#include "providers/cpu/simd/products.h"

namespace infiniops::cpu {

constexpr int kManyRows = 192;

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
        block_(2 * kBlockKeys) {
    for (size_t band = 0; band < bands_.size(); ++band) LoadBand(band);
  }

  void Attend(KeyRange range) {
    for (int first = range.first, count; first < range.end; first += count) {
      count = std::min(kBlockKeys, range.end - first);
      if (!WidenBlock(first, count)) return sums_.Poison();
      if (tile_.rows <= kMostRowsToPrefetch)
        Prefetch({first + count, std::min(first + count + kBlockKeys, range.end)});
      ForEachTile<kTileBands>(bands_.size(), [&](int band, auto bands) {
        AttendBlock<bands>(band, {first, first + count});
      });
    }
    for (size_t band = 0; band < bands_.size(); ++band) StoreBand(band);
  }

 private:
  static constexpr int kBlockKeys = 64, kTileBands = 3, kScalars = kRegisters / 4;
  static constexpr int kMostRowsToPrefetch = 96;  // With more, the arithmetic sets the pace.

  // The state of kLanes query rows, one in each SIMD lane. Lanes past the tile's end repeat its
  // last row.
  struct Band {
    Ints positions, first_keys, end_keys;
    Floats slopes, row_max, row_sum;
  };

  // One key or value in float32. It has the same size for every head size, which makes the offsets
  // constants. The extra chunk spreads the rows over the cache's sets.
  struct WidenedRow {
    Chunk chunks[kMaxHeadSize / kChunkSize + 1];
  };
  static constexpr int kKeyStride = sizeof(WidenedRow) / sizeof(float);

  void LoadBand(int index) {
    Band& band = bands_[index];
    band.row_max = Splat(-kInfinity);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = std::min(index * kLanes + lane, tile_.rows - 1);
      const auto [first, end] = call_.Visible(tile_, row);
      band.positions[lane] = call_.Position(tile_, row);
      band.first_keys[lane] = first, band.end_keys[lane] = end;
      band.slopes[lane] = call_.Slope(tile_, tile_.first_head, row);
      call_.LoadQuery(tile_, tile_.first_head, row, block_[lane].chunks);
    }
    for (int channel = 0; channel < width_; channel += kLanes) {
      Transpose(VectorsOf(block_.get()) + channel / kLanes, kKeyStride / kLanes,
                &queries_[index * width_ + channel], 1);
    }
  }

  void StoreBand(int index) {
    for (int channel = 0; channel < width_; channel += kLanes) {
      Transpose(&outs_[index * width_ + channel], 1, VectorsOf(block_.get()) + channel / kLanes,
                kKeyStride / kLanes);
    }
    for (int lane = 0, row = index * kLanes; lane < kLanes && row < tile_.rows; ++lane, ++row) {
      sums_.row_max[row] = bands_[index].row_max[lane];
      sums_.row_sum[row] = bands_[index].row_sum[lane];
      std::copy_n(block_[lane].chunks, call_.chunks, &sums_.outs[row * call_.chunks]);
    }
  }

  // Converts a block's keys, and then its values, to float32. Returns false if a page is out of
  // range.
  bool WidenBlock(int first, int count) {
    return DispatchCache(call_.cache_dtype, [&](auto element) {
      using T = decltype(element);
      for (int i = 0; i < RoundUp(count, kScalars); ++i) {
        const int slot = tile_.sequence->slots.Find(first + std::min(i, count - 1));
        if (slot == SequenceSlots::kBad) return false;
        for (bool value : {false, true}) {
          WidenPlainly(call_.KeyOrValue<T>(value, slot, tile_.first_head), call_.head_size,
                       block_[value * kBlockKeys + i].chunks);
        }
      }
      return true;
    });
  }

  // One head's keys lie too far apart for the CPU's own prefetcher.
  void Prefetch(KeyRange keys) const {
    const int bytes = call_.head_size * SizeOf(call_.cache_dtype);
    for (int key = keys.first; key < keys.end; ++key) {
      const int slot = tile_.sequence->slots.Find(key);
      if (slot == SequenceSlots::kBad) return;
      for (bool value : {false, true}) {
        const uintptr_t row = AddressOf(call_.KeyOrValue<char>(value, slot, tile_.first_head));
        for (int line = 0; line < bytes; line += kLineBytes) PrefetchChunk<char>(row + line);
      }
    }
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
      AddOuterProducts<kKeyStride, 1>(FloatsOf(&block_[key]), &queries_[first_band * width_],
                                      width_, call_.head_size, sums);
      ForEachSum(sums, [&](Floats sum, int s, int b) { scores[b * kBlockKeys + key + s] = sum; });
    }
    for (int b = 0; b < kBands; ++b)
      carried[b] = UpdateSoftmax(bands[b], block.first, count, scores + b * kBlockKeys);
    for (int channel = 0; channel < call_.head_size; channel += kScalars) {
      Floats* const outs = &outs_[first_band * width_ + channel];
      Floats sums[kScalars][kBands];
      ForEachSum(sums, [&](Floats& sum, int s, int b) { sum = outs[b * width_ + s] * carried[b]; });
      AddOuterProducts<1, kKeyStride>(FloatsOf(&block_[kBlockKeys]) + channel, scores, kBlockKeys,
                                      count, sums);
      ForEachSum(sums, [&](Floats sum, int s, int b) { outs[b * width_ + s] = sum; });
    }
  }

  // sums[s][b] += scalars[s * kScalarStride + step * kStepStride] * vectors[b * stride + step]
  template <int kScalarStride, int kStepStride, int kBands>
  INFINIOPS_INLINE static void AddOuterProducts(const float* scalars, const Floats* vectors,
                                                int stride, int steps,
                                                Floats (&sums)[kScalars][kBands]) {
    for (int step = 0; step < steps; ++step, scalars += kStepStride, ++vectors) {
      ForEachSum(sums, [&](Floats& sum, int s, int b) {
        sum += scalars[s * kScalarStride] * vectors[b * stride];
      });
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
    const bool sees_all =
        band.first_keys[kLanes - 1] <= first_key && first_key + count <= band.end_keys[0];
    if (!sees_all || call_.scoring.softcap != 0 || call_.scoring.slopes) {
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
  const Scratch<WidenedRow> block_;  // Also the buffer for transposing a band's rows.
};

}  // namespace infiniops::cpu
