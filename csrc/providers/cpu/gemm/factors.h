// How a chunk of elements becomes 32-bit factors, and how those are multiplied.
#pragma once

#include "providers/cpu/simd/chunk.h"

namespace infiniops::cpu {

// The multiply-add of the kernels for [out, in] weights, for elements of type `T`.
template <class T>
struct Factors {
  static constexpr int kVectors = 2;

  INFINIOPS_INLINE static void Unpack(const T* source, int count, Floats* factors) {
    const Chunk chunk = LoadChunk(source, count);
    factors[0] = chunk.halves[0], factors[1] = chunk.halves[1];
  }

  INFINIOPS_INLINE static void Add(Floats& sum, Floats a, Floats b) { sum += a * b; }
};

#ifdef __AVX512BF16__

// A factor is a pair of elements, and one vdpbf16ps adds both products. Only AMD CPUs choose this
// build, since on Zen 5 the instruction has twice float32's rate. On an Intel Emerald Rapids,
// prefill with it runs at two thirds of the speed.
template <>
struct Factors<BFloat16> {
  static constexpr int kVectors = 1;

  INFINIOPS_INLINE static void Unpack(const BFloat16* source, int count, Floats* factors) {
    factors[0] = BitCast<Floats>(LoadPairs(source, count));
  }

  INFINIOPS_INLINE static void Add(Floats& sum, Floats a, Floats b) {
    sum = _mm512_dpbf16_ps(sum, BitCast<__m512bh>(a), BitCast<__m512bh>(b));
  }
};

#endif

}  // namespace infiniops::cpu
