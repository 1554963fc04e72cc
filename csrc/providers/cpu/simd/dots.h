// The inner loop of gemm and of attention's scores.
#pragma once

#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

// With three left rows, that is 12 sums, 3 left vectors and 1 right one in AVX2's 16 registers.
constexpr int kDotColumns = 4;
constexpr int kMaxDotRows = 3;

// sums[r][c] = dot(left + r * left_stride, right[c]). A sum's bits do not depend on `kRows`.
// The right rows are prefetched `prefetch_bytes` ahead, unless that is 0.
template <int kRows, class T>
inline void Dots(const float* left, int64_t left_stride, const T* const (&right)[kDotColumns],
                 int64_t depth, float (*sums)[kDotColumns], int64_t prefetch_bytes = 0) {
  Floats partial[kRows][kDotColumns] = {};
  const auto step = [&](int64_t i, int count) __attribute__((always_inline)) {
    Floats rows[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) rows[r] = Load(left + r * left_stride + i, count);
#pragma GCC unroll 4
    for (int c = 0; c < kDotColumns; ++c) {
      const Floats column = Load(right[c] + i, count);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) partial[r][c] += rows[r] * column;
    }
  };
  constexpr int kLine = 64 / sizeof(T);
  int64_t done = 0;
  for (; prefetch_bytes != 0 && done + kLine <= depth; done += kLine) {
    for (const T* row : right) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(reinterpret_cast<intptr_t>(row + done) + prefetch_bytes));
    }
    for (int i = 0; i < kLine; i += kLanes) step(done + i, kLanes);
  }
  for (; done + kLanes <= depth; done += kLanes) step(done, kLanes);
  if (done < depth) step(done, static_cast<int>(depth - done));
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int c = 0; c < kDotColumns; ++c) sums[r][c] = Sum(partial[r][c]);
  }
}

// The same for 1 to kMaxDotRows rows.
template <class... Arguments>
inline void Dots(int64_t rows, Arguments&&... arguments) {
  if (rows == 1) return Dots<1>(arguments...);
  if (rows == 2) return Dots<2>(arguments...);
  Dots<kMaxDotRows>(arguments...);
}

}  // namespace infiniops::cpu
