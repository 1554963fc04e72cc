// Loads and stores for fp8 caches. Stores saturate, and round to nearest even.
#pragma once

#include "providers/cpu/simd/vector.h"

namespace infiniops::cpu {

// An fp8 value, and the constants of its format.
template <int kMantissaBitsValue, uint32_t kLargestBitsValue>
struct Float8 {
  static constexpr int kMantissaBits = kMantissaBitsValue, kDroppedBits = 23 - kMantissaBits;
  static constexpr int kBias = (1 << (6 - kMantissaBits)) - 1;
  static constexpr uint32_t kLargestBits = kLargestBitsValue, kNanBits = 0x7F;
  static constexpr uint32_t kExponentGap = (127 - kBias) << 23;
  static constexpr float kSmallest = 1.0f / (1 << (kBias - 1 + kMantissaBits));

  uint8_t bits;
};
using Float8E4M3 = Float8<3, 0x7E>;
using Float8E5M2 = Float8<2, 0x7B>;

using Bytes = uint8_t __attribute__((vector_size(kLanes)));

inline Words LoadBytes(const void* source) {
#if defined(__AVX512F__)
  return BitCast<Words>(
      _mm512_maskz_cvtepu8_epi32(kAllLanes, _mm_loadu_si128(static_cast<const __m128i*>(source))));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
#else
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return __builtin_convertvector(bytes, Words);
#endif
}

template <int kMantissaBits, uint32_t kLargestBits>
inline Floats Load(const Float8<kMantissaBits, kLargestBits>* source) {
  using Format = Float8<kMantissaBits, kLargestBits>;
  const Words bits = LoadBytes(source), magnitude = bits & 0x7F;
  const Words shifted = magnitude << Format::kDroppedBits;
  const Floats subnormal =
      __builtin_convertvector(BitCast<Ints>(magnitude), Floats) * Format::kSmallest;
  // With every exponent bit set, e5m2's infinity stays one, and the rest are NaN.
  const Words value = Select(
      magnitude < (1u << kMantissaBits), BitCast<Words>(subnormal),
      Select(magnitude <= kLargestBits, shifted + Format::kExponentGap, shifted | 0x7F800000));
  return BitCast<Floats>(value | (bits & 0x80) << 24);
}

template <int kMantissaBits, uint32_t kLargestBits>
inline void Store(Float8<kMantissaBits, kLargestBits>* target, Floats v) {
  using Format = Float8<kMantissaBits, kLargestBits>;
  constexpr int kDropped = Format::kDroppedBits;
  const Words bits = BitCast<Words>(v), magnitude = bits & 0x7FFFFFFF;
  const Floats size = BitCast<Floats>(magnitude);
  const Words normal = (magnitude - Format::kExponentGap + (1 << (kDropped - 1)) - 1 +
                        (magnitude >> kDropped & 1)) >>
                       kDropped;
  // Floats near this one are spaced as the subnormals are, so the addition does the rounding.
  constexpr float kRounder = Format::kSmallest * 0x1p23f;
  const Words subnormal = BitCast<Words>(size + kRounder) - BitCast<uint32_t>(kRounder);
  Words value = Select(size < Format::kSmallest * (1 << kMantissaBits), subnormal, normal);
  value = Select(value > kLargestBits, Words{} + kLargestBits, value);
  value = Select(v == v, value | (bits >> 24 & 0x80), Words{} + Format::kNanBits);
  const Bytes bytes = __builtin_convertvector(value, Bytes);
  std::memcpy(static_cast<void*>(target), &bytes, sizeof bytes);
}

}  // namespace infiniops::cpu
