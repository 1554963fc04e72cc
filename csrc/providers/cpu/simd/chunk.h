// Loads two vectors of elements at a time, in the order that is cheapest to convert to float32.
//
// For bfloat16 that is the even elements and then the odd ones. It takes a shift and a mask, where
// the plain order takes twice as many instructions. A dot product does not depend on the order, as
// long as both operands have the same one.
#pragma once

#include <algorithm>
#include <type_traits>

#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

constexpr int kChunkSize = 2 * kLanes;

template <class T>
constexpr bool kEvensFirst = std::is_same_v<T, BFloat16>;

// Two vectors of floats.
struct Chunk {
  Floats halves[2];

  void operator*=(Floats factors) { halves[0] *= factors, halves[1] *= factors; }
};

// The bits of the first `count` elements, two to a lane.
INFINIOPS_INLINE inline Words LoadPairs(const BFloat16* source, int count) {
  Words pairs = {};
#ifdef __AVX512F__
  if (count < kChunkSize)
    return BitCast<Words>(_mm512_maskz_loadu_epi16((1u << count) - 1, source));
#endif
  std::memcpy(&pairs, source, count * sizeof(BFloat16));
  return pairs;
}

// Elements past `count` load as zeros.
template <class T>
INFINIOPS_INLINE inline Chunk LoadChunk(const T* source, int count = kChunkSize) {
  if constexpr (kEvensFirst<T>) {
    const Words pairs = LoadPairs(source, count);
    return {{BitCast<Floats>(pairs << 16), BitCast<Floats>(pairs & 0xFFFF0000)}};
  } else {
    if (count <= kLanes) return {{Load(source, count), Floats{}}};
    return {{Load(source), Load(source + kLanes, count - kLanes)}};
  }
}

// What is prefetched may lie past a buffer's end, where pointers must not go.
inline uintptr_t AddressOf(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

constexpr int kLineBytes = 64;

template <class T>
constexpr int kChunksPerLine = std::max<int>(1, kLineBytes / (kChunkSize * sizeof(T)));

// Prefetches into the L2 cache.
template <class T>
INFINIOPS_INLINE inline void PrefetchChunk(uintptr_t chunk) {
  for (unsigned line = 0; line < kChunkSize * sizeof(T); line += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(chunk + line), 0, 2);
  asm volatile("");  // Or GCC may find that a caller has no effect, and drop the call.
}

// Reorders floats from the plain order, as if they had been loaded as `T`.
template <class T>
inline Chunk InChunkOrder(Chunk plain) {
  if constexpr (!kEvensFirst<T>) return plain;
  const auto [a, b] = plain.halves;
  return {{Shuffle<EveryOther<false>>(a, b), Shuffle<EveryOther<true>>(a, b)}};
}

template <class T>
inline Chunk InPlainOrder(Chunk loaded) {
  if constexpr (!kEvensFirst<T>) return loaded;
  const auto [a, b] = loaded.halves;
  return {{Shuffle<InterleaveLanes<false>>(a, b), Shuffle<InterleaveLanes<true>>(a, b)}};
}

// Calls `body(index, count)` for each whole chunk of `size` elements, then for the rest.
template <class Body>
INFINIOPS_INLINE inline void ForEachChunk(int64_t size, Body body) {
  const int64_t whole = size / kChunkSize;
  for (int64_t index = 0; index < whole; ++index) body(index, kChunkSize);
  if (const int rest = size % kChunkSize; rest > 0) body(whole, rest);
}

// Converts to float32 in the plain order, with zeros to the end of the last chunk.
template <class T>
INFINIOPS_INLINE inline void WidenPlainly(const T* source, int64_t size, Chunk* target) {
  ForEachChunk(size, [&](int64_t index, int count) INFINIOPS_INLINE {
    target[index] = InPlainOrder<T>(LoadChunk(source + index * kChunkSize, count));
  });
}

}  // namespace infiniops::cpu
