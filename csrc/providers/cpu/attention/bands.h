// What the kernels for many rows share, forward and backward. A band is kLanes rows of a tile, one
// in each SIMD lane. Lanes past the tile's end repeat its last row.
#pragma once

#include "providers/cpu/attention/call.h"
#include "providers/cpu/scratch.h"
#include "providers/cpu/simd/products.h"

namespace infiniops::cpu {

constexpr int kManyRows = 192;

// The sums that stay in registers: kScalars broadcast elements times kTileBands vectors.
constexpr int kTileBands = 3, kScalars = kRegisters / 4;

// sums[s][b] += scalars[s * kScalarStride + step * kStepStride] * vectors[b * stride + step]
template <int kScalarStride, int kStepStride, int kBands>
INFINIOPS_INLINE inline void AddOuterProducts(const float* scalars, const Floats* vectors,
                                              int stride, int steps,
                                              Floats (&sums)[kScalars][kBands]) {
  for (int step = 0; step < steps; ++step, scalars += kStepStride, ++vectors) {
    ForEachSum(sums, [&](Floats& sum, int s, int b) {
      sum += scalars[s * kScalarStride] * vectors[b * stride];
    });
  }
}

inline int RowInLane(const Tile& tile, int band, int lane) {
  return std::min(band * kLanes + lane, tile.rows - 1);
}

// What the mask and ALiBi need to know of a band's rows.
struct RowBand {
  Ints positions, first_keys, end_keys;
  Floats slopes;

  static RowBand Of(const AttentionCall& call, const Tile& tile, int index) {
    RowBand band = {};
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = RowInLane(tile, index, lane);
      const auto [first, end] = call.Visible(tile, row);
      band.positions[lane] = call.Position(tile, row);
      band.first_keys[lane] = first, band.end_keys[lane] = end;
      band.slopes[lane] = call.Slope(tile, tile.first_head, row);
    }
    return band;
  }

  bool SeesAll(KeyRange keys) const {
    return first_keys[kLanes - 1] <= keys.first && keys.end <= end_keys[0];
  }
};

// A block of keys and their values in float32, for a tile of one KV head. Before the first block
// and after the last, it is the buffer for transposing the tile's bands.
class KeyBlock {
  // It has the same size for every head size, which makes the offsets constants. The extra chunk
  // spreads the rows over the cache's sets.
  struct WidenedRow {
    Chunk chunks[kMaxHeadSize / kChunkSize + 1];
  };

 public:
  static constexpr int kKeys = 64, kStride = sizeof(WidenedRow) / sizeof(float);

  KeyBlock(const AttentionCall& call, const Tile& tile)
      : call_(call), tile_(tile), rows_(2 * kKeys) {}

  const float* Key(int index) const { return FloatsOf(&rows_[index]); }
  const float* Value(int index) const { return FloatsOf(&rows_[kKeys + index]); }

  // Repeats the last key up to a multiple of kScalars. Returns false if a page is out of range.
  bool Widen(int first, int count) {
    return DispatchCache(call_.cache_dtype, [&](auto element) {
      using T = decltype(element);
      for (int i = 0; i < RoundUp(count, kScalars); ++i) {
        const int slot = tile_.sequence->slots.Find(first + std::min(i, count - 1));
        if (slot == SequenceSlots::kBad) return false;
        for (bool value : {false, true}) {
          WidenPlainly(call_.KeyOrValue<T>(value, slot, tile_.first_head), call_.head_size,
                       rows_[value * kKeys + i].chunks);
        }
      }
      return true;
    });
  }

  void Prefetch(KeyRange keys) const {
    for (int key = keys.first; key < keys.end; ++key) {
      const int slot = tile_.sequence->slots.Find(key);
      if (slot == SequenceSlots::kBad) return;
      for (bool value : {false, true})
        call_.PrefetchRow(call_.KeyOrValue<char>(value, slot, tile_.first_head), call_.cache_dtype);
    }
  }

  // Calls `read(row, chunks)` to fill in the row of each lane.
  template <class Read>
  void ReadBand(int band, Read read) {
    for (int lane = 0; lane < kLanes; ++lane)
      read(RowInLane(tile_, band, lane), rows_[lane].chunks);
  }

  // Gives the band that was read last, as a vector for each channel.
  void TransposeBand(Floats* channels) const {
    for (int i = 0; i < 2 * call_.chunks; ++i)
      Transpose(VectorsOf(rows_.get()) + i, kStride / kLanes, channels + i * kLanes, 1);
  }

  // Takes a vector for each channel, and calls `write(row, chunks)` for each of the band's rows.
  template <class Write>
  void WriteBand(int band, const Floats* channels, Write write) {
    for (int i = 0; i < 2 * call_.chunks; ++i)
      Transpose(channels + i * kLanes, 1, VectorsOf(rows_.get()) + i, kStride / kLanes);
    for (int lane = 0, row = band * kLanes; lane < kLanes && row < tile_.rows; ++lane, ++row)
      write(row, rows_[lane].chunks);
  }

 private:
  const AttentionCall& call_;
  const Tile& tile_;
  const Scratch<WidenedRow> rows_;
};

}  // namespace infiniops::cpu
