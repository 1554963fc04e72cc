// The inner loops of gemm and attention. Each keeps a tile of sums in registers, and reads
// several rows of elements side by side: one stream does not keep a core's memory requests busy.
#pragma once

#include "providers/cpu/simd/chunk.h"

namespace infiniops::cpu {

constexpr int kStreams = 8;

// A row of elements, and the one to prefetch while it is read.
template <class T>
struct Stream {
  const T* row;
  uintptr_t ahead;

  INFINIOPS_INLINE Chunk Read(int64_t start, int count) const {
    PrefetchChunk<T>(ahead + start * sizeof(T));
    return LoadChunk(row + start, count);
  }
};

// Calls back with `count`, from 1 to kMax, as a type.
template <int kMax, class Callback>
INFINIOPS_INLINE inline void DispatchCount(int64_t count, Callback callback) {
  if constexpr (kMax > 1) {
    if (count < kMax) return DispatchCount<kMax - 1>(count, callback);
  }
  callback(std::integral_constant<int, kMax>());
}

// Cuts `rows` into tiles of nearly one size. Calls `body(first, size)`, with the size as a type.
template <int kMax, class Body>
INFINIOPS_INLINE inline void ForEachTile(int rows, Body body) {
  for (int first = 0; first < rows;) {
    const int left = rows - first;
    const int size = left <= kMax ? left : std::min(kMax, (left + 1) / 2);
    DispatchCount<kMax>(size, [&](auto typed_size) { body(first, typed_size); });
    first += size;
  }
}

// Calls `body(sums[row][column], row, column)`.
template <int kRows, int kColumns, class Body>
INFINIOPS_INLINE inline void ForEachSum(Floats (&sums)[kRows][kColumns], Body body) {
  INFINIOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    INFINIOPS_UNROLL
    for (int column = 0; column < kColumns; ++column) body(sums[row][column], row, column);
  }
}

// totals[row * stride + column] = the sum of the lanes of sums[row][column].
template <int kRows, int kColumns>
INFINIOPS_INLINE inline void StoreSums(Floats (&sums)[kRows][kColumns], float* totals,
                                       int64_t stride) {
  constexpr int kCount = RoundUp(kRows * kColumns, kLanes);
  Floats flat[kCount] = {};
  float added[kCount];
  ForEachSum(sums, [&](Floats sum, int r, int c) { flat[r * kColumns + c] = sum; });
  INFINIOPS_UNROLL
  for (int i = 0; i < kCount; i += kLanes) Store(added + i, Sums(flat + i));
  for (int r = 0; r < kRows; ++r)
    std::memcpy(totals + r * stride, added + r * kColumns, 4 * kColumns);
}

constexpr int kMaxDotRows = 4;

// dots[r * dots_stride + s] = dot(left row r, stream s from `offset` on).
// The left rows are whole chunks.
template <int kRows, class T>
inline void DotStreams(const Chunk* left, const Stream<T>* streams, int64_t offset, int64_t size_k,
                       float* dots, int64_t dots_stride) {
  constexpr int kTogether = std::min(kStreams, kRegisters / 2 / (kRows == 3 ? 4 : kRows));
  const int64_t chunks = CeilDiv(size_k, kChunkSize);
  for (int first = 0; first < kStreams; first += kTogether) {
    Floats sums[kRows][kTogether] = {};
    ForEachChunk(size_k, [&](int64_t index, int count) INFINIOPS_INLINE {
      INFINIOPS_UNROLL
      for (int s = 0; s < kTogether; ++s) {
        const Chunk right = streams[first + s].Read(offset + index * kChunkSize, count);
        INFINIOPS_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][s] += left[r * chunks + index].halves[0] * right.halves[0];
          sums[r][s] += left[r * chunks + index].halves[1] * right.halves[1];
        }
      }
    });
    StoreSums(sums, dots + first, dots_stride);
  }
}

constexpr int kMaxWeightedRows = 6;

// Row r of `totals` += the sum over s of weights[r * weights_stride + s] * stream s, from
// `offset` on.
template <int kRows, class T>
inline void AddWeightedStreams(const float* weights, int64_t weights_stride,
                               const Stream<T>* streams, int stream_count, int64_t offset,
                               int64_t width, Chunk* totals) {
  const int64_t chunks = CeilDiv(width, kChunkSize);
  const auto add = [&](auto together, int64_t index, int count) INFINIOPS_INLINE {
    constexpr int kTogether = together;
    Floats sums[kRows][2 * kTogether];
    const auto total = [&](int r, int v) -> Floats& {
      return totals[r * chunks + index + v / 2].halves[v % 2];
    };
    ForEachSum(sums, [&](Floats& sum, int r, int v) { sum = total(r, v); });
    for (int s = 0; s < stream_count; ++s) {
      Chunk read[kTogether];
      INFINIOPS_UNROLL
      for (int c = 0; c < kTogether; ++c)
        read[c] = streams[s].Read(offset + (index + c) * kChunkSize, count);
      ForEachSum(sums, [&](Floats& sum, int r, int v) {
        sum += weights[r * weights_stride + s] * read[v / 2].halves[v % 2];
      });
    }
    ForEachSum(sums, [&](Floats sum, int r, int v) { total(r, v) = sum; });
  };
  int64_t index = 0;
  if constexpr (4 * kRows + 6 <= kRegisters) {
    for (; (index + 2) * kChunkSize <= width; index += 2)
      add(std::integral_constant<int, 2>(), index, kChunkSize);
  }
  ForEachChunk(width - index * kChunkSize, [&](int64_t next, int count) INFINIOPS_INLINE {
    add(std::integral_constant<int, 1>(), index + next, count);
  });
}

}  // namespace infiniops::cpu
