// Mathematical functions of vectors, with IEEE 754's results for NaNs, infinities and zeros.
#pragma once

#include "providers/cpu/simd/vector.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace infiniops::cpu {

// These two pass on a NaN, and put -0 below 0. Equal floats differ at most in the sign of a zero.
inline Floats Maximum(Floats a, Floats b) {
  const Floats tie = BitCast<Floats>(BitCast<Words>(a) & BitCast<Words>(b));
  return Select(a == b, tie, Select((a > b) | (a != a), a, b));
}

inline Floats Minimum(Floats a, Floats b) { return -Maximum(-a, -b); }

inline Floats Sqrt(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(kAllLanes, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// e^x for every result that is a normal float. Exp gives up a little sooner at both ends.
INFINIOPS_INLINE inline Floats FullRangeExp(Floats x) {
  constexpr float kE = 2.71828183f;
  const Ints high = x > 80.0f, low = x < -80.0f;
  const Floats shift = Select(high, Splat(1.0f), Select(low, Splat(-1.0f), Floats{}));
  return Exp(x - shift) * Select(high, Splat(kE), Select(low, Splat(1.0f / kE), Splat(1.0f)));
}

// The standard normal tail beyond `distance`, over exp(-distance^2 / 2).
//
// It is t * P(t), with t = 3 / (3 + distance). P is a least-squares fit of the relative error,
// which is below 2e-7 up to a distance of 13.3. Past that, the exponential is 0.
INFINIOPS_INLINE inline Floats ScaledNormalTail(Floats distance) {
  const Floats t = 3.0f / (3.0f + distance);
  Floats series = Splat(-0.023891652f);
  for (float term : {0.134809524f, -0.281471312f, 0.229919896f, -0.0604488812f, 0.122714147f,
                     0.111758105f, 0.13365984f, 0.132950351f}) {
    series = series * t + term;
  }
  return t * series;
}

// It computes the tail itself, since 1 + erf cancels for a negative x.
INFINIOPS_INLINE inline Floats NormalCdf(Floats x) {
  const Floats tail = Exp(-0.5f * x * x) * ScaledNormalTail(Abs(x));
  return Select(x < 0.0f, tail, 1.0f - tail);
}

// erfc(|x|), with a small relative error.
INFINIOPS_INLINE inline Floats ErfcOfAbs(Floats x) {
  constexpr float kSqrt2 = 1.41421356f;
  return Exp(-x * x) * (2.0f * ScaledNormalTail(kSqrt2 * Abs(x)));
}

// Up to here, the Taylor series below is exact in float32.
constexpr float kErfSeriesLimit = 0.75f;

INFINIOPS_INLINE inline Floats ErfSeries(Floats x) {
  constexpr float kTwoOverSqrtPi = 1.12837917f;
  Floats series = Splat(kTwoOverSqrtPi / 685440);
  INFINIOPS_UNROLL
  for (float divisor : {-75600.0f, 9360.0f, -1320.0f, 216.0f, -42.0f, 10.0f, -3.0f, 1.0f})
    series = series * (x * x) + kTwoOverSqrtPi / divisor;
  return series * x;
}

INFINIOPS_INLINE inline Floats Erf(Floats x) {
  const Floats size = 1.0f - ErfcOfAbs(x);
  return Select(Abs(x) < kErfSeriesLimit, ErfSeries(x), Select(x < 0.0f, -size, size));
}

INFINIOPS_INLINE inline Floats Erfc(Floats x) {
  const Floats tail = ErfcOfAbs(x);
  return Select(Abs(x) < kErfSeriesLimit, 1.0f - ErfSeries(x), Select(x < 0.0f, 2.0f - tail, tail));
}

}  // namespace infiniops::cpu
