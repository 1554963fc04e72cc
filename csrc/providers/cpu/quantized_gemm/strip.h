// A strip is the weights of kLanes columns of the result, which take four vectors at each step. It
// is two octets on AVX-512, one on AVX2 and half of one on the baseline.
#pragma once

#include "providers/cpu/quantized_gemm/problem.h"

namespace infiniops::cpu {

constexpr int kStripVectors = kLanes / kQuads;

// A place in the weights.
struct StripStart {
  int64_t column, chunk;
};

// Reads some chunks of a strip, and prefetches as many from where its owner will read later.
template <class Format>
class StripReader {
 public:
  StripReader(const QuantizedProblem& problem, int64_t max_chunks)
      : p_(problem),
        // Vectors are loaded and stored whole, so they may pass the last group.
        scale_stride_((((max_chunks - 1) >> p_.group_shift) + 1) * kGroupFloats + kLanes),
        scales_(kOctets * scale_stride_) {}

  // `start.chunk` is the first of its group, unless the group is the whole row.
  void Seek(StripStart start, int64_t chunks, StripStart later) {
    const int shift = p_.group_shift;
    const int64_t groups = ((chunks - 1) >> shift) + 1;
    for (int i = 0; i < kOctets; ++i) {
      const int64_t octet = p_.OctetOf(start.column + i * kOctetRows);
      const int64_t later_octet = p_.OctetOf(later.column + i * kOctetRows);
      values_[i] = p_.Values(octet) + start.chunk * Format::kChunkWords;
      later_[i] = AddressOf(p_.Values(later_octet) + later.chunk * Format::kChunkWords);
      p_.WidenScales(octet, start.chunk >> shift, groups, &scales_[i * scale_stride_]);
      p_.PrefetchScales(later_octet, later.chunk >> shift, groups);
    }
    first_row_ = kLanes < kOctetRows ? start.column % kOctetRows : 0;
  }

  // In these, `chunk` and `group` count from the start, and `v` is one of the strip's vectors.
  INFINIOPS_INLINE const uint32_t* Values(int64_t chunk, int v) const {
    return values_[v / kOctetVectors] + chunk * Format::kChunkWords + RowOf(v) * kQuadLanes;
  }

  INFINIOPS_INLINE Floats Decode(int64_t chunk, int step, int v, Floats zeros) const {
    return Format::Decode(Values(chunk, v), step, zeros);
  }

  INFINIOPS_INLINE Floats Scales(int64_t group, int v) const {
    return Spread(group * kGroupFloats, v) * Format::kScaleFactor;
  }

  INFINIOPS_INLINE Floats Zeros(int64_t group, int v) const {
    return Format::kHasZeros ? Spread(group * kGroupFloats + kOctetRows, v) : Floats{};
  }

  // Into the L1 cache, unless a panel needs that.
  template <bool kSparesL1 = false>
  INFINIOPS_INLINE void Prefetch(int64_t chunk) const {
    constexpr int kChunkBytes = Format::kChunkWords * sizeof(uint32_t);
    INFINIOPS_UNROLL
    for (int i = 0; i < kOctets; ++i) {
      INFINIOPS_UNROLL
      for (int line = 0; line < kChunkBytes; line += kLineBytes) {
        const uintptr_t address = later_[i] + chunk * kChunkBytes + line;
        __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kSparesL1 ? 2 : 3);
      }
    }
  }

 private:
  static constexpr int kOctetRows = QuantizedGemm::kOctetRows;
  static constexpr int kOctets = CeilDiv(kLanes, kOctetRows), kOctetVectors = kOctetRows / kQuads;
  static constexpr int kGroupFloats = kOctetRows << Format::kHasZeros;

  static constexpr int QuadOf(int lane) { return lane / kQuadLanes; }

  // The vector's first row in its octet.
  int RowOf(int v) const {
    return (kLanes < kOctetRows ? first_row_ : 0) + v % kOctetVectors * kQuads;
  }

  // Gives each quad the float of its row.
  INFINIOPS_INLINE Floats Spread(int64_t offset, int v) const {
    const Floats rows = Load(&scales_[v / kOctetVectors * scale_stride_ + offset + RowOf(v)]);
    return Shuffle<QuadOf>(rows, rows);
  }

  const QuantizedProblem& p_;
  const int64_t scale_stride_;
  const Scratch<float> scales_;
  const uint32_t* values_[kOctets];
  uintptr_t later_[kOctets];
  int first_row_;
};

constexpr int LaneOfColumn(int column) { return column % kQuads * kQuadLanes + column / kQuads; }

// Adds up each quad of a strip's sums, to give a lane for each column.
INFINIOPS_INLINE inline Floats ColumnSums(const Floats (&sums)[kStripVectors]) {
  const Floats columns = Sums<kQuadLanes>(sums);
  return Shuffle<LaneOfColumn>(columns, columns);
}

}  // namespace infiniops::cpu
