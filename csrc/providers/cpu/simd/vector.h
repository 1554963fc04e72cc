// A thin layer over the compiler's vector types: 4 floats on the baseline (SSE2, NEON), 8 on AVX2
// and 16 on AVX-512.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// An array of vectors stays in registers only if all that touches it is inlined and unrolled.
#define INFINIOPS_INLINE __attribute__((always_inline))
#define INFINIOPS_UNROLL _Pragma("GCC unroll 32")

namespace infiniops::cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
constexpr __mmask16 kAllLanes = 0xFFFF;  // GCC 12 warns about its own unmasked intrinsics.
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
inline To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline Floats Splat(float value) { return value - Floats{}; }

// `mask` is the result of a comparison.
template <class Vector>
inline Vector Select(Ints mask, Vector chosen, Vector otherwise) {
  return mask ? chosen : otherwise;
}

// `a`, unless `b` is larger. So a NaN in `b` is passed over.
inline Floats Max(Floats a, Floats b) { return Select(b > a, b, a); }

// An array of vectors, or of structs of them, as its lanes.
template <class Vectors>
inline const float* FloatsOf(const Vectors* vectors) {
  return reinterpret_cast<const float*>(vectors);
}

template <class Vectors>
inline Floats* VectorsOf(Vectors* vectors) {
  return reinterpret_cast<Floats*>(vectors);
}

// e^x within 2 units in the last place; 0 below -87, and infinity above 88.
inline Floats Exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder =
      12582912.0f;  // 1.5 * 2^23: a sum with it holds an integer in its low bits.
  const Floats shifted = x * kLog2E + kRounder;
  const Floats n = shifted - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low;
  Floats series = Splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  const Floats power = BitCast<Floats>((BitCast<Words>(shifted) + 127) << 23);
  return Select(x < -87.0f, Floats{}, Select(x > 88.0f, Splat(kInfinity), series * power));
}

inline Floats Abs(Floats x) { return BitCast<Floats>(BitCast<Words>(x) & 0x7FFFFFFF); }

inline Floats Tanh(Floats x) {
  // Near 0 the exponential's form would cancel, so that part is the series.
  Floats series = Splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = series * (x * x) + term;
  return Select(Abs(x) < 0.3f, series * x, 1.0f - 2.0f / (Exp(2.0f * x) + 1.0f));
}

}  // namespace infiniops::cpu
