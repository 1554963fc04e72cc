// quantized_gemm for many rows. A panel, which is one strip within a block of K, is decoded and
// scaled into the L1 cache. The microkernel then multiplies each tile of a block of rows by it,
// with the sums in registers.
#pragma once

#include "providers/cpu/quantized_gemm/strip.h"

namespace infiniops::cpu {

// The cache-blocked quantized_gemm kernel. Only decoding depends on the format.
class BlockedQuantizedGemm {
 public:
  explicit BlockedQuantizedGemm(const QuantizedProblem& problem)
      : p_(problem), blocks_(CeilDiv(p_.activations.tiles(), kBlockTiles)) {}

  template <class Format>
  Status Run(const Context& context) const {
    return ForEachColumnRange(context, blocks_, p_.width, kUnit, kMaxColumns,
                              p_.chunks * CeilDiv(p_.rows, blocks_),
                              [&](auto... range) { MultiplyBlock<Format>(range...); });
  }

 private:
  static constexpr int kMaxTileRows = TiledActivations::kMaxTileRows;
  // On AVX-512 a panel takes 24 KiB, and a block's activations take 384 KiB of the L2 cache.
  static constexpr int kPanelChunks = 12, kBlockTiles = CeilDiv(16 * kLanes, kMaxTileRows);
  static constexpr int kUnit = 48, kMaxColumns = 8 * kUnit;
  static_assert(kPanelChunks % (1 << QuantizedGemm::kMaxGroupShift) == 0);

  // A strip's weights, for one chunk of K.
  struct PanelChunk {
    Floats steps[kChunkSteps][kStripVectors];
  };

  template <class Format>
  void MultiplyBlock(int64_t block, int64_t first_column, int columns) const {
    const TiledActivations& x = p_.activations;
    const int64_t first_tile = x.tiles() * block / blocks_;
    const int tiles = x.tiles() * (block + 1) / blocks_ - first_tile;
    int64_t bounds[kBlockTiles + 1];  // The tiles' first rows.
    for (int tile = 0; tile <= tiles; ++tile) bounds[tile] = x.FirstRow(first_tile + tile);
    const int rows = bounds[tiles] - bounds[0], strips = CeilDiv(columns, kLanes);
    const Scratch<Floats> sums(strips * rows);
    std::fill_n(sums.get(), strips * rows, Floats{});

    StripReader<Format> strip(p_, kPanelChunks);
    PanelChunk panel[kPanelChunks];
    for (int64_t start = 0; start < p_.chunks; start += kPanelChunks) {
      const int chunks = std::min<int64_t>(kPanelChunks, p_.chunks - start);
      for (int i = 0; i < strips; ++i) {
        const int64_t column = first_column + i * kLanes;
        const bool wraps = i + 1 == strips && start + chunks < p_.chunks;
        strip.Seek(
            {column, start}, chunks,
            wraps ? StripStart{first_column, start + chunks} : StripStart{column + kLanes, start});
        DecodePanel(strip, chunks, panel);
        for (int tile = 0; tile < tiles; ++tile) {
          const int64_t row = bounds[tile];
          DispatchCount<kMaxTileRows>(bounds[tile + 1] - row, [&](auto size) {
            MultiplyTile<size>(x.From(row) + start * size, panel, chunks,
                               &sums[i * rows + row - bounds[0]]);
          });
        }
      }
    }
    for (int row = 0; row < rows; ++row) {
      Floats results[kMaxColumns / kLanes];
      for (int i = 0; i < strips; ++i) results[i] = sums[i * rows + row];
      p_.StoreResults(bounds[0] + row, first_column, columns, results);
    }
  }

  template <class Format>
  void DecodePanel(const StripReader<Format>& strip, int chunks, PanelChunk* panel) const {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int group = chunk >> p_.group_shift;
      strip.template Prefetch</*kSparesL1=*/true>(chunk);
      INFINIOPS_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const Floats scales = strip.Scales(group, v), zeros = strip.Zeros(group, v);
        Floats weights[kChunkSteps];  // A store in between would have the words read again.
        INFINIOPS_UNROLL
        for (int step = 0; step < kChunkSteps; ++step)
          weights[step] = strip.Decode(chunk, step, v, zeros) * scales;
        INFINIOPS_UNROLL
        for (int step = 0; step < kChunkSteps; ++step) panel[chunk].steps[step][v] = weights[step];
      }
    }
  }

  // The microkernel. `totals` has a vector for each row.
  template <int kRows>
  __attribute__((noinline)) static void MultiplyTile(const StepChunk* x, const PanelChunk* panel,
                                                     int chunks, Floats* totals) {
    Floats sums[kRows][kStripVectors] = {};
    for (int chunk = 0; chunk < chunks; ++chunk, x += kRows) {
#pragma GCC unroll 2
      for (int step = 0; step < kChunkSteps; ++step) {
        const auto add = [&](int row, int v) INFINIOPS_INLINE {
          sums[row][v] += panel[chunk].steps[step][v] * x[row].Broadcast(step);
        };
        // The inner loop's operands stay in registers, and there is room only for the fewer.
        INFINIOPS_UNROLL
        for (int i = 0; i < kRows * kStripVectors; ++i) {
          if (kRows < kStripVectors)
            add(i % kRows, i / kRows);
          else
            add(i / kStripVectors, i % kStripVectors);
        }
      }
    }
    INFINIOPS_UNROLL
    for (int row = 0; row < kRows; ++row) totals[row] += ColumnSums(sums[row]);
  }

  const QuantizedProblem& p_;
  const int64_t blocks_;
};

}  // namespace infiniops::cpu
