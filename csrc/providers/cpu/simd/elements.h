// Loads and stores between the element types and vectors of floats. Stores round to nearest even.
#pragma once

#include "common/dtype.h"
#include "common/status.h"
#include "providers/cpu/simd/float8.h"
#include "providers/cpu/simd/shuffles.h"

namespace infiniops::cpu {

// A float16 value.
struct Half {
  uint16_t bits;
};
// A bfloat16 value.
struct BFloat16 {
  uint16_t bits;
};

using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

inline Words LoadShorts(const void* source) {
  Shorts shorts;
  std::memcpy(&shorts, source, sizeof shorts);
  // GCC 12 would take three instructions.
#if defined(__AVX512F__)
  return BitCast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, BitCast<__m256i>(shorts)));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(shorts)));
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

inline void StoreShorts(void* target, Words words) {
  const Shorts shorts = __builtin_convertvector(words, Shorts);
  std::memcpy(target, &shorts, sizeof shorts);
}

inline Floats Load(const float* source) {
  Floats v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

// Broadcasts 2 or 4 floats across a vector.
template <int kCount>
inline Floats LoadRepeated(const float* source) {
  if constexpr (kCount == kLanes) return Load(source);
#ifdef __AVX512F__
  if constexpr (kCount == 4) return _mm512_maskz_broadcast_f32x4(kAllLanes, _mm_loadu_ps(source));
#elif defined(__AVX2__)
  if constexpr (kCount == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(source));
  return _mm256_castpd_ps(_mm256_broadcast_sd(reinterpret_cast<const double*>(source)));
#endif
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  uint64_t pair;
  std::memcpy(&pair, source, sizeof pair);
  return BitCast<Floats>(Pairs{} + pair);
}

inline void Store(float* target, Floats v) { std::memcpy(target, &v, sizeof v); }

inline Floats Load(const BFloat16* source) { return BitCast<Floats>(LoadShorts(source) << 16); }

inline void Store(BFloat16* target, Floats v) {
  const Words bits = BitCast<Words>(v);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  StoreShorts(target, Select(v == v, rounded, Words{} + 0x7FC0));
}

#if defined(__AVX512F__)

inline Floats Load(const Half* source) {
  return _mm512_maskz_cvtph_ps(kAllLanes,
                               _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

inline void Store(Half* target, Floats v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target),
                      _mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__F16C__)

inline Floats Load(const Half* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

inline void Store(Half* target, Floats v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                   _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

#else

// Neither goes through a subnormal float, since XLA's threads flush those to zero.
constexpr uint32_t kExponentGap = (127 - 15) << 23;

inline Floats Load(const Half* source) {
  const Words bits = LoadShorts(source), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + kExponentGap;
  const Floats subnormal = __builtin_convertvector(BitCast<Ints>(magnitude), Floats) * 0x1p-24f;
  const Words value = Select(magnitude < 0x0400, BitCast<Words>(subnormal),
                             Select(magnitude < 0x7C00, normal, normal + kExponentGap));
  return BitCast<Floats>(value | (bits & 0x8000) << 16);
}

inline void Store(Half* target, Floats v) {
  const Words bits = BitCast<Words>(v), magnitude = bits & 0x7FFFFFFF;
  const Floats size = BitCast<Floats>(magnitude);
  const Words normal = (magnitude - kExponentGap + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  const Words subnormal = BitCast<Words>(size + 0.5f) - BitCast<uint32_t>(0.5f);
  const Words beyond = Select(v == v, Words{} + 0x7C00, Words{} + 0x7E00);
  const Words value = Select(size < 0x1p-14f, subnormal, Select(size < 65536.0f, normal, beyond));
  StoreShorts(target, value | (bits >> 16 & 0x8000));
}

#endif

// The first `count` elements only. The rest load as zeros.
template <class T>
INFINIOPS_INLINE inline Floats Load(const T* source, int count) {
  if (count == kLanes) return Load(source);
  T padded[sizeof(Floats) / sizeof(T)] = {};
#ifdef __AVX512F__
  _mm512_storeu_si512(padded, _mm512_maskz_loadu_epi8((1ull << count * sizeof(T)) - 1, source));
#else
  std::memcpy(padded, source, count * sizeof(T));
#endif
  return Load(padded);
}

template <class T>
inline void Store(T* target, Floats v, int count) {
  if (count == kLanes) return Store(target, v);
  T padded[kLanes];
  Store(padded, v);
  std::memcpy(target, padded, count * sizeof(T));
}

// Calls `body(start, count)` for each whole vector of `size` elements, then for the rest.
template <class Body>
INFINIOPS_INLINE inline void ForEachVector(int64_t size, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= size; start += kLanes) body(start, kLanes);
  if (start < size) body(start, static_cast<int>(size - start));
}

template <class From, class To>
inline void Convert(const From* source, int64_t size, To* target) {
  ForEachVector(size,
                [&](int64_t i, int count) { Store(target + i, Load(source + i, count), count); });
}

// Calls back with a value of the element type.
template <class Callback>
auto DispatchFloat(DType dtype, Callback callback) {
  if (dtype == DType::kFloat16) return callback(Half{});
  if (dtype == DType::kBFloat16) return callback(BFloat16{});
  return callback(float{});
}

// The same for a cache, which may be fp8.
template <class Callback>
auto DispatchCache(DType dtype, Callback callback) {
  if (dtype == DType::kFloat8E4M3) return callback(Float8E4M3{});
  if (dtype == DType::kFloat8E5M2) return callback(Float8E5M2{});
  return DispatchFloat(dtype, callback);
}

}  // namespace infiniops::cpu
