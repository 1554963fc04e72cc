// Moves between lanes: sums, transposes and interleaving.
#pragma once

#include <utility>

#include "providers/cpu/simd/vector.h"

namespace infiniops::cpu {

template <int (*kSource)(int), int... kLane>
INFINIOPS_INLINE inline Floats Shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{kSource(kLane)...});
#endif
}

// Lane i gets lane kSource(i), counting through `a` and then `b`.
template <int (*kSource)(int)>
INFINIOPS_INLINE inline Floats Shuffle(Floats a, Floats b) {
  return Shuffle<kSource>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Interleaves the even, or the odd, blocks of `kSize` lanes of two vectors.
template <int kSize, bool kOdd>
constexpr int InterleaveBlocks(int lane) {
  return (lane & ~kSize) + kOdd * kSize + (lane & kSize ? kLanes : 0);
}

template <bool kOdd>
constexpr int EveryOther(int lane) {
  return 2 * lane + kOdd;
}

template <bool kSecondHalf>
constexpr int InterleaveLanes(int lane) {
  return (kSecondHalf * kLanes + lane) / 2 + lane % 2 * kLanes;
}

// Swaps the odd blocks of `a` with the even ones of `b`.
template <int kSize>
INFINIOPS_INLINE inline void Exchange(Floats& a, Floats& b) {
  const Floats evens = Shuffle<InterleaveBlocks<kSize, false>>(a, b);
  b = Shuffle<InterleaveBlocks<kSize, true>>(a, b);
  a = evens;
}

template <int kSize, int kMinSize>
INFINIOPS_INLINE inline void ExchangeDownTo(Floats (&rows)[kLanes]) {
  INFINIOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kSize)) Exchange<kSize>(rows[i], rows[i | kSize]);
  }
  if constexpr (kSize > kMinSize) ExchangeDownTo<kSize / 2, kMinSize>(rows);
}

// Transposes a kLanes x kLanes matrix. Squares of `kBlock` x `kBlock` move as a whole.
template <int kBlock = 1>
inline void Transpose(const Floats* source, int64_t source_stride, Floats* target,
                      int64_t target_stride) {
  Floats rows[kLanes];
  INFINIOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = source[i * source_stride];
  if constexpr (kBlock < kLanes) ExchangeDownTo<kLanes / 2, kBlock>(rows);
  INFINIOPS_UNROLL
  for (int i = 0; i < kLanes; ++i) target[i * target_stride] = rows[i];
}

// Horizontal sums. Lane i of the result is the sum of the aligned group of `kCount` lanes that
// contains lane i, in `vectors[i % kCount]`. That takes three instructions a vector.
template <int kCount = kLanes>
INFINIOPS_INLINE inline Floats Sums(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Floats halved[kCount / 2];
    INFINIOPS_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      Floats a = vectors[i], b = vectors[i + kCount / 2];
      Exchange<kCount / 2>(a, b);
      halved[i] = a + b;
    }
    return Sums<kCount / 2>(halved);
  }
}

template <int kSize = kLanes / 2, class Combine>
INFINIOPS_INLINE inline float Reduce(Floats v, Combine combine) {
  v = combine(v, Shuffle<InterleaveBlocks<kSize, true>>(v, v));
  if constexpr (kSize > 1) return Reduce<kSize / 2>(v, combine);
  return v[0];
}

inline float Sum(Floats v) {
  return Reduce(v, [](Floats a, Floats b) { return a + b; });
}

}  // namespace infiniops::cpu
