// quantized_gemm for few rows. The weights are decoded in registers as they come from memory, and
// a group's scale is applied to its sums.
#pragma once

#include "providers/cpu/quantized_gemm/fixed_point.h"

namespace infiniops::cpu {

// The quantized_gemm kernel for decoding.
template <class Format>
class StreamedQuantizedGemm {
 public:
  static constexpr int kMaxTileRows = TiledActivations::kMaxTileRows;
  // Only AVX-512 decodes so cheaply that doing it again for a second tile beats the blocked kernel.
  static constexpr int kMaxRows = kLanes == 16 ? 8 : std::min(4, kMaxTileRows);

  explicit StreamedQuantizedGemm(const QuantizedProblem& problem)
      : p_(problem), fixed_point_(problem) {}

  Status Run(const Context& context) const {
    return ForEachColumnRange(context, 1, p_.width, kUnit, kMaxColumns, p_.chunks * kChunkCost,
                              [&](int64_t, auto... range) { Multiply(range...); });
  }

 private:
  // Threads take whole units, which are whole strips. The next unit is prefetched.
  static constexpr int kUnit = 16, kMaxColumns = 1024;
  static constexpr int kChunkCost = 8;  // A chunk of int4 is as long as 8 elements of 16 bits.

  using Results = Floats[kMaxColumns / kLanes];  // Of one row.

  void Multiply(int64_t first_column, int columns) const {
    const TiledActivations& x = p_.activations;
    StripReader<Format> strip(p_, p_.chunks);
    Results results[kMaxRows];
    int bounds[CeilDiv(kMaxRows, kMaxTileRows) + 1];  // The tiles' first rows.
    for (int tile = 0; tile <= x.tiles(); ++tile) bounds[tile] = x.FirstRow(tile);
    for (int i = 0; i * kLanes < columns; ++i) {
      const int64_t column = first_column + i * kLanes;
      strip.Seek({column, 0}, p_.chunks, {column + kUnit, 0});
      for (int tile = 0; tile < x.tiles(); ++tile) {
        const int row = bounds[tile];
        DispatchCount<std::min(kMaxRows, kMaxTileRows)>(bounds[tile + 1] - row, [&](auto size) {
          MultiplyTile<size>(strip, x.From(row), results + row, i);
        });
      }
    }
    for (int row = 0; row < p_.rows; ++row)
      p_.StoreResults(row, first_column, columns, results[row]);
  }

  template <int kRows>
  __attribute__((noinline)) void MultiplyTile(const StripReader<Format>& strip,
                                              const StepChunk* tile, Results* results,
                                              int index) const {
    Floats totals[kRows][kStripVectors] = {};
    for (int64_t group = 0; group << p_.group_shift < p_.chunks; ++group)
      AddGroup(strip, tile, group, totals);
    INFINIOPS_UNROLL
    for (int row = 0; row < kRows; ++row) results[row][index] = ColumnSums(totals[row]);
  }

  template <int kRows>
  INFINIOPS_INLINE void AddGroup(const StripReader<Format>& strip, const StepChunk* tile,
                                 int64_t group, Floats (&totals)[kRows][kStripVectors]) const {
    if constexpr (kRows == 1 && FixedPointRow<Format>::kExists) {
      if (fixed_point_.Has(group)) return fixed_point_.AddGroup(strip, group, totals[0]);
    }
    Floats sums[kRows][kStripVectors] = {}, zeros[kStripVectors];
    INFINIOPS_UNROLL
    for (int v = 0; v < kStripVectors; ++v) zeros[v] = strip.Zeros(group, v);
    const int64_t end = std::min(p_.chunks, (group + 1) << p_.group_shift);
    for (int64_t chunk = group << p_.group_shift; chunk < end; ++chunk) {
      const StepChunk* const x = tile + chunk * kRows;
      strip.Prefetch(chunk);
      INFINIOPS_UNROLL
      for (int step = 0; step < kChunkSteps; ++step) {
        INFINIOPS_UNROLL
        for (int v = 0; v < kStripVectors; ++v) {
          const Floats weights = strip.Decode(chunk, step, v, zeros[v]);
          INFINIOPS_UNROLL
          for (int row = 0; row < kRows; ++row) sums[row][v] += weights * x[row].Broadcast(step);
        }
      }
    }
    ForEachSum(totals, [&](Floats& total, int row, int v)
                           INFINIOPS_INLINE { total += sums[row][v] * strip.Scales(group, v); });
  }

  const QuantizedProblem& p_;
  const FixedPointRow<Format> fixed_point_;
};

}  // namespace infiniops::cpu
