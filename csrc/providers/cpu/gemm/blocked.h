// gemm for many rows and [out, in] weights. The microkernel multiplies a band of kLanes rows by a
// panel of kPanelColumns columns, with the sums in registers.
//
// A vector of packed activations holds kSteps consecutive values along K for each of several rows,
// and the kSteps matching weights are broadcast across it. So only the activations and the results
// are transposed. The far larger weights are only converted to float32, by the first band that uses
// them. A panel's columns lie far apart in memory, for the reason given in streamed.h.
#pragma once

#include "providers/cpu/gemm/factors.h"
#include "providers/cpu/gemm/problem.h"

namespace infiniops::cpu {

// The cache-blocked gemm kernel.
template <class T>
class BlockedGemm {
 public:
  explicit BlockedGemm(const GemmProblem<T>& problem)
      : p_(problem),
        chunks_(CeilDiv(p_.size_k, kChunkSize)),
        bands_(CeilDiv(p_.rows, kLanes)),
        blocks_(CeilDiv(p_.rows, kBlockRows)),
        block_bands_(CeilDiv(bands_, blocks_)),
        activations_(p_.matrices * bands_ * chunks_) {}

  Status Run(const Context& context) const {
    INFINIOPS_TRY(ForEach(context, p_.matrices * bands_, kLanes * p_.size_k,
                          [&](int64_t band) { PackBand(band / bands_, band % bands_); }));
    return ForEachColumnRange(
        context, p_.matrices * blocks_, p_.width, kStripColumns, kMaxColumns,
        p_.size_k * block_bands_, [&](int64_t block, int64_t first_column, int columns) {
          MultiplyBlock(block / blocks_, block % blocks_, first_column, columns);
        });
  }

 private:
  // A band has as many rows as there are lanes, so `kSteps` steps of it fill `kSteps` vectors.
  static constexpr int kSteps = kRegisters / 8, kPanelColumns = 6;
  static constexpr int kStripColumns = 48;  // Whole panels, and whole vectors.
  static constexpr int kBlockRows = 16 * kLanes, kMaxColumns = 8 * kStripColumns;
  // K is divided into blocks that are short enough for a block's activations to stay in the L2
  // cache.
  static constexpr int kKBlockElements = 384 * kBlockRows, kMaxKBlock = 2048;
  static constexpr int kStreamBytesAhead = 256;  // One band is too quick to prefetch a panel ahead.
  static constexpr int kVectors = Factors<T>::kVectors;

  // A band's packed activations, for one chunk of K.
  struct BandChunk {
    Floats steps[kVectors * kLanes];
  };
  // A panel's converted weights, for one chunk of K.
  struct PanelChunk {
    Floats columns[kPanelColumns][kVectors];
  };

  // The weights of kPanelColumns columns, within one block of K.
  struct Panel {
    const T* rows[kPanelColumns];
    int64_t size_k, bytes_ahead;
    int bands, sums_stride;
    PanelChunk* unpacked;
  };

  BandChunk* Band(int64_t matrix, int64_t band) const {
    return activations_.get() + (matrix * bands_ + band) * chunks_;
  }

  void PackBand(int64_t matrix, int64_t band) const {
    const auto spare = p_.SpareRows(kLanes);
    const T* rows[kLanes];  // Past the edge, the last row again.
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = p_.Activations(matrix, std::min(band * kLanes + i, p_.rows - 1),
                               spare ? spare.get() + i * p_.size_k : nullptr);
    }
    BandChunk* const packed = Band(matrix, band);
    ForEachChunk(p_.size_k, [&](int64_t index, int count) INFINIOPS_INLINE {
      Floats factors[kLanes * kVectors];
      for (int i = 0; i < kLanes; ++i)
        Factors<T>::Unpack(rows[i] + index * kChunkSize, count, factors + i * kVectors);
      for (int v = 0; v < kVectors; ++v)
        Transpose<kSteps>(factors + v, kVectors, packed[index].steps + v * kLanes, 1);
    });
  }

  void MultiplyBlock(int64_t matrix, int64_t block, int64_t first_column, int columns) const {
    const int64_t first_band = bands_ * block / blocks_, stride = p_.weight_stride;
    const int bands = bands_ * (block + 1) / blocks_ - first_band;
    const int padded = RoundUp(columns, kStripColumns), part = padded / kPanelColumns;
    const int64_t most = std::min<int64_t>(kKBlockElements / (block_bands_ * kLanes), kMaxKBlock);
    const int64_t k_blocks = CeilDiv(std::max<int64_t>(p_.size_k, 1), most);
    const int64_t k_block = CeilDiv(chunks_, k_blocks) * kChunkSize;
    const Scratch<PanelChunk> unpacked(k_block / kChunkSize);
    const Scratch<Floats> sums(bands * padded);
    std::fill_n(sums.get(), bands * padded, Floats{});

    for (int64_t start = 0; start < p_.size_k; start += k_block) {
      const T* const weights = p_.Weights(matrix) + first_column * stride + start;
      Panel panel{{}, std::min(k_block, p_.size_k - start), 0, bands, part, unpacked.get()};
      for (int column = 0; column < part; ++column) {
        for (int c = 0; c < kPanelColumns; ++c)
          panel.rows[c] = weights + std::min(c * part + column, columns - 1) * stride;
        const bool wraps = column + 1 == part && start + k_block < p_.size_k;
        panel.bytes_ahead = bands == 1 ? kStreamBytesAhead
                                       : (wraps ? k_block - column * stride : stride) * sizeof(T);
        for (int band = 0; band < bands; ++band) {
          const auto multiply = band == 0 ? MultiplyTile<true> : MultiplyTile<false>;
          multiply(Band(matrix, first_band + band) + start / kChunkSize, panel,
                   band * kChunksPerLine<T>, &sums[band * padded + column]);
        }
      }
    }
    for (int band = 0; band < bands; ++band)
      StoreBand(matrix, (first_band + band) * kLanes, first_column, columns, &sums[band * padded]);
  }

  // The microkernel. Each band prefetches a part of the next panel, so that memory is read at an
  // even pace.
  template <bool kUnpacks>
  static void MultiplyTile(const BandChunk* activations, const Panel& panel, int until_prefetch,
                           Floats* totals) {
    Floats sums[kPanelColumns][kSteps] = {};
    ForEachChunk(panel.size_k, [&](int64_t index, int count) INFINIOPS_INLINE {
      PanelChunk& chunk = panel.unpacked[panel.bands == 1 ? 0 : index];
      if constexpr (kUnpacks) {
        INFINIOPS_UNROLL
        for (int c = 0; c < kPanelColumns; ++c)
          Factors<T>::Unpack(panel.rows[c] + index * kChunkSize, count, chunk.columns[c]);
      }
      if (until_prefetch-- == 0) {
        until_prefetch = panel.bands * kChunksPerLine<T> - 1;
        for (const T* row : panel.rows)
          PrefetchChunk<T>(AddressOf(row + index * kChunkSize) + panel.bytes_ahead);
      }
#pragma GCC unroll 2
      for (int step = 0; step < kVectors * kLanes; step += kSteps) {
        ForEachSum(sums, [&](Floats& sum, int c, int v) INFINIOPS_INLINE {
          Factors<T>::Add(sum, LoadRepeated<kSteps>(FloatsOf(chunk.columns[c]) + step),
                          activations[index].steps[step + v]);
        });
      }
    });
    INFINIOPS_UNROLL
    for (int c = 0; c < kPanelColumns; ++c) totals[c * panel.sums_stride] += Sums<kSteps>(sums[c]);
  }

  // `sums` has a vector for each column.
  void StoreBand(int64_t matrix, int64_t first_row, int64_t first_column, int columns,
                 const Floats* sums) const {
    constexpr int kRowVectors = kMaxColumns / kLanes;
    Floats results[kLanes * kRowVectors];
    for (int v = 0; v * kLanes < columns; ++v)
      Transpose(sums + v * kLanes, 1, results + v, kRowVectors);
    for (int i = 0; i < kLanes && first_row + i < p_.rows; ++i) {
      p_.StoreResults(matrix, first_row + i, first_column, columns,
                      FloatsOf(results + i * kRowVectors));
    }
  }

  const GemmProblem<T>& p_;
  const int64_t chunks_, bands_, blocks_, block_bands_;
  const Scratch<BandChunk> activations_;
};

}  // namespace infiniops::cpu
