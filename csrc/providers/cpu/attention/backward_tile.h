// The backward pass for a tile of rows. It recomputes the weights a block of keys at a time.
//
// For the scores, their gradients and `dq`, the SIMD lanes hold rows, as in ManyRows. `dk` and `dv`
// are sums over rows, so there the lanes hold channels and the weights are broadcast. The tile
// keeps `q` and `dout` in both layouts, and so nothing is transposed for a block.
#pragma once

#include "providers/cpu/attention/backward_call.h"
#include "providers/cpu/attention/bands.h"

namespace infiniops::cpu {

// The kernel for a tile of up to kManyRows rows, each of which sees a key.
class BackwardTile {
 public:
  BackwardTile(const BackwardCall& call, const Tile& tile)
      : call_(call),
        tile_(tile),
        width_(call.chunks * kChunkSize),
        bands_(CeilDiv(tile.rows, kLanes)),
        column_stride_(bands_ * kLanes + 1),
        block_(call, tile),
        memory_(3 * bands_ * width_ + 2 * (width_ / kLanes) * column_stride_ + 2 * kWeightsSize) {
    Floats* next = memory_.get();
    const auto take = [&](int size) { return std::exchange(next, next + size); };
    for (Operand* operand : {&q_, &dout_})
      *operand = {take(bands_ * width_), take(width_ / kLanes * column_stride_)};
    dq_ = take(bands_ * width_), weights_ = take(kWeightsSize), dscores_ = take(kWeightsSize);
    for (int row = 0; row < tile.rows; ++row) call.PrefetchOperands(tile, row);
    for (int band = 0; band < bands_; ++band) LoadBand(band);
  }

  // Finds the weights of a block of keys and the gradients of their scores, and adds to `dq`.
  // Blocks must come in rising order.
  void Differentiate(KeyRange keys) {
    keys_ = keys;
    block_.Widen(keys.first, keys.end - keys.first);
    ForEachTile<kTileBands>(bands_, [&](int band, auto bands) { DifferentiateBands<bands>(band); });
    for (int key = keys.first; key < keys.end; key += kScalars)
      rows_of_keys_[(key - keys.first) / kScalars] = RowsThatSee({key, key + kScalars});
  }

  // Adds the tile's share of the block's `dv` or `dk` to `totals`, or with `is_first` stores it.
  // `totals` has `vectors` vectors for each key, and for a multiple of kScalars keys.
  void AddDkOrDv(bool value, bool is_first, int vectors, Floats* totals) const {
    ForEachTile<kTileBands>(vectors, [&](int first, auto count) {
      SumOverRows<count>(value ? weights_ : dscores_,
                         (value ? dout_ : q_).columns + first * column_stride_, is_first, vectors,
                         totals + first);
    });
  }

  void Prefetch(KeyRange keys) const { block_.Prefetch(keys); }

  void StoreDq() {
    for (int i = 0; i < bands_ * width_; ++i) dq_[i] *= call_.scoring.scale;
    for (int band = 0; band < bands_; ++band) {
      block_.WriteBand(band, dq_ + band * width_,
                       [&](int row, const Chunk* dq) { call_.StoreDq(tile_, row, dq); });
    }
  }

 private:
  static constexpr int kMaxBands = kManyRows / kLanes, kKeyStride = KeyBlock::kStride;

  // The vectors from one key's weights to the next one's. An odd count spreads them over the
  // cache's sets.
  static constexpr int kWeightStride = kMaxBands + 1;
  static constexpr int kWeightsSize = KeyBlock::kKeys * kWeightStride;

  // dscore = weight * (dweight - baseline)
  struct Band : RowBand {
    Floats lse, baseline;
  };

  // The tile's rows of `q`, scaled, or of `dout`.
  struct Operand {
    Floats* bands;    // By band, then channel.
    Floats* columns;  // By vector of channels, then row.
  };

  // The rows from `first` up to `end`.
  struct RowRange {
    int first, end;
  };

  template <class Read>
  void LoadOperand(int band, Operand operand, Read read) {
    block_.ReadBand(band, [&](int row, Chunk* chunks) {
      read(row, chunks);
      for (int i = 0; i < width_ / kLanes; ++i)
        operand.columns[i * column_stride_ + row] = VectorsOf(chunks)[i];
    });
    block_.TransposeBand(operand.bands + band * width_);
  }

  void LoadBand(int index) {
    LoadOperand(index, q_,
                [&](int row, Chunk* q) { call_.LoadQuery(tile_, tile_.first_head, row, q); });
    LoadOperand(index, dout_, [&](int row, Chunk* dout) { call_.LoadDout(tile_, row, dout); });
    Floats* const out = dq_ + index * width_;
    block_.ReadBand(index, [&](int row, Chunk* chunks) { call_.LoadOut(tile_, row, chunks); });
    block_.TransposeBand(out);
    Band band = {RowBand::Of(call_, tile_, index), Floats{}, Floats{}};
    // In the order of a dweight's sum, so that the two cancel exactly where one key has all weight.
    for (int i = 0; i < call_.head_size; ++i)
      band.baseline += out[i] * dout_.bands[index * width_ + i];
    std::fill_n(out, width_, Floats{});
    for (int lane = 0; lane < kLanes; ++lane) {
      band.lse[lane] = call_.Lse(tile_, RowInLane(tile_, index, lane));
      band.baseline[lane] -= call_.Dlse(tile_, RowInLane(tile_, index, lane));
    }
    states_[index] = band;
  }

  // Keys come in rising order, so each search goes on from where the last one ended.
  RowRange RowsThatSee(KeyRange keys) {
    auto& [first, end] = seeing_;
    while (first < tile_.rows && states_[first / kLanes].end_keys[first % kLanes] <= keys.first)
      ++first;
    while (end < tile_.rows && states_[end / kLanes].first_keys[end % kLanes] < keys.end) ++end;
    return seeing_;
  }

  // It covers each group of kScalars keys of which the bands see any, as SumOverRows needs.
  template <int kBands>
  void DifferentiateBands(int band) {
    const int first_seen = std::max(states_[band].first_keys[0] - keys_.first, 0);
    const int end_seen =
        std::min(keys_.end, states_[band + kBands - 1].end_keys[kLanes - 1]) - keys_.first;
    const int first = first_seen / kScalars * kScalars;
    if (end_seen <= first) return;
    const int end = RoundUp(end_seen, kScalars);

    Floats scores[kBands * KeyBlock::kKeys], dweights[kBands * KeyBlock::kKeys];
    DotBands<kBands>(block_.Key(0), {first, end}, q_.bands + band * width_, scores);
    DotBands<kBands>(block_.Value(0), {first, end}, dout_.bands + band * width_, dweights);
    for (int b = 0; b < kBands; ++b)
      Weigh(band + b, {first, end}, scores + b * KeyBlock::kKeys, dweights + b * KeyBlock::kKeys);
    for (int channel = 0; channel < call_.head_size; channel += kScalars) {
      Floats sums[kScalars][kBands] = {};
      AddOuterProducts<1, kKeyStride>(block_.Key(first) + channel, dweights + first,
                                      KeyBlock::kKeys, end_seen - first, sums);
      Floats* const dq = dq_ + band * width_ + channel;
      ForEachSum(sums, [&](Floats sum, int s, int b) { dq[b * width_ + s] += sum; });
    }
  }

  // The products of the block's keys, or values, with some bands. `dots` is by band, then key.
  template <int kBands>
  void DotBands(const float* block, KeyRange keys, const Floats* bands, Floats* dots) const {
    for (int key = keys.first; key < keys.end; key += kScalars) {
      Floats sums[kScalars][kBands] = {};
      AddOuterProducts<kKeyStride, 1>(block + key * kKeyStride, bands, width_, call_.head_size,
                                      sums);
      ForEachSum(sums,
                 [&](Floats sum, int s, int b) { dots[b * KeyBlock::kKeys + key + s] = sum; });
    }
  }

  // Stores a band's weights and the gradients of its scores, which also replace `dweights`. `keys`
  // count from the block's first.
  void Weigh(int index, KeyRange keys, Floats* scores, Floats* dweights) {
    const Band band = states_[index];
    const float softcap = call_.scoring.softcap;
    for (int i = keys.first; i < keys.end; ++i) dweights[i] -= band.baseline;
    if (softcap != 0) {
      for (int i = keys.first; i < keys.end; ++i) {
        const Floats tanh = Tanh(scores[i] / softcap);
        scores[i] = softcap * tanh;
        dweights[i] *= 1.0f - tanh * tanh;
      }
    }
    if (!band.SeesAll({keys_.first + keys.first, keys_.first + keys.end}) || call_.scoring.slopes) {
      for (int i = keys.first; i < keys.end; ++i) {
        scores[i] = call_.BiasAndMask(scores[i], Ints{} + (keys_.first + i), band.positions,
                                      band.first_keys, band.end_keys, band.slopes);
      }
    }
    Floats *const weights = weights_ + index, *const dscores = dscores_ + index;
    for (int i = keys.first; i < keys.end; ++i) {
      const Floats weight = Exp(scores[i] - band.lse);
      weights[i * kWeightStride] = weight;
      dscores[i * kWeightStride] = dweights[i] *= weight;
    }
  }

  template <int kVectors>
  void SumOverRows(const Floats* factors, const Floats* columns, bool is_first, int stride,
                   Floats* totals) const {
    for (int key = 0; key < keys_.end - keys_.first; key += kScalars, totals += kScalars * stride) {
      const auto [first, end] = rows_of_keys_[key / kScalars];
      Floats sums[kScalars][kVectors] = {};
      AddOuterProducts<kWeightStride * kLanes, 1>(FloatsOf(factors + key * kWeightStride) + first,
                                                  columns + first, column_stride_, end - first,
                                                  sums);
      if (!is_first)
        ForEachSum(sums, [&](Floats& sum, int s, int v) { sum += totals[s * stride + v]; });
      ForEachSum(sums, [&](Floats sum, int s, int v) { totals[s * stride + v] = sum; });
    }
  }

  const BackwardCall& call_;
  const Tile& tile_;
  const int width_, bands_, column_stride_;
  KeyBlock block_;
  const Scratch<Floats> memory_;
  Operand q_, dout_;
  Floats* dq_;                  // By band, then channel.
  Floats *weights_, *dscores_;  // Of the block: by key, then band.
  Band states_[kMaxBands];
  KeyRange keys_ = {};  // The block's.
  RowRange seeing_ = {}, rows_of_keys_[KeyBlock::kKeys / kScalars];
};

}  // namespace infiniops::cpu
