// Multiplies int4 weights by one row of activations with AVX-512's integer dot products (VNNI),
// which take half as many instructions as decoding the weights to floats.
//
// Nearly every group of 16-bit activations is exactly a power of two times integers of 23 bits.
// Those are three signed bytes, or limbs, each. Any other group is left to the floats.
#pragma once

#include "providers/cpu/quantized_gemm/strip.h"

namespace infiniops::cpu {

#ifdef __AVX512F__

template <class Format>
class FixedPointRow {
 public:
  static constexpr bool kExists = !std::is_same_v<Format, Fp8Format>;

  explicit FixedPointRow(const QuantizedProblem& problem)
      : p_(problem),
        is_used_(kExists && p_.rows == 1 && p_.group_shift <= QuantizedGemm::kMaxGroupShift &&
                 __builtin_cpu_supports("avx512vnni")),
        chunks_(is_used_ ? p_.chunks : 0),
        groups_(is_used_ ? p_.chunks : 0) {
    for (int64_t group = 0; is_used_ && group << p_.group_shift < p_.chunks; ++group)
      Convert(group);
  }

  bool Has(int64_t group) const { return is_used_ && groups_[group].unit != 0; }

  INFINIOPS_INLINE void AddGroup(const StripReader<Format>& strip, int64_t group,
                                 Floats (&totals)[kStripVectors]) const {
    Words sums[kStripVectors][kLimbs] = {};
    for (int64_t chunk = group << p_.group_shift; chunk < EndOf(group); ++chunk) {
      strip.Prefetch(chunk);
      INFINIOPS_UNROLL
      for (int i = 0; i < 2 * kStripVectors; ++i) {
        const int is_high = i / kStripVectors, v = i % kStripVectors;
        const Words nibbles = LoadWords(strip.Values(chunk, v)) >> 4 * is_high & 0x0F0F0F0F;
        INFINIOPS_UNROLL
        for (int limb = 0; limb < kLimbs; ++limb) {
          const Floats bytes = LoadRepeated<kQuadLanes>(chunks_[chunk].bytes[is_high][limb]);
          // By its name, since the module is built for CPUs without it too.
          asm("vpdpbusd %2, %1, %0" : "+v"(sums[v][limb]) : "v"(nibbles), "v"(bytes));
        }
      }
    }
    const Group& own = groups_[group];
    INFINIOPS_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Words zeros = Format::kHasZeros ? BitCast<Words>(Truncated(strip.Zeros(group, v)))
                                            : QuantizedGemm::kDefaultZero - Words{};
      // The parts may wrap round. The whole is at most 32 terms of 15 * 2^22, and fits.
      const Words total = sums[v][0] + (sums[v][1] << 8) + (sums[v][2] << 16) - zeros * own.sums;
      totals[v] +=
          __builtin_convertvector(BitCast<Ints>(total), Floats) * own.unit * strip.Scales(group, v);
    }
  }

 private:
  static constexpr int kLimbs = 3, kMagnitudeBits = 22;

  // For the low and the high nibbles, each limb of the values that meet a quad's 16 bytes.
  struct Chunk {
    float bytes[2][kLimbs][kQuadLanes];
  };

  struct Group {
    Words sums;  // Of the integers that meet each lane.
    float unit;  // What an integer counts, or 0 if the activations are not such integers.
  };

  // Where a StepChunk has the value for a nibble of each byte of a quad.
  template <int kIsHigh>
  static constexpr int PlaceOf(int byte) {
    const int nibble = byte % 4 * 2 + kIsHigh, step = nibble % 4 * 2 + nibble / 4;
    return step * kQuadLanes + byte / 4;
  }

  template <int kGap>
  static constexpr int Across(int lane) {
    return lane ^ kGap;
  }

  template <int kGap>
  static Words AddAcross(Words words) {
    const auto bits = BitCast<Floats>(words);
    return words + BitCast<Words>(Shuffle<Across<kGap>>(bits, bits));
  }

  static Ints Truncated(Floats values) { return __builtin_convertvector(values, Ints); }

  int64_t EndOf(int64_t group) const { return std::min(p_.chunks, (group + 1) << p_.group_shift); }

  void Convert(int64_t group) const {
    constexpr int kLeastExponent = 64, kMostExponent = 254;  // With their bias.
    const StepChunk* const x = p_.activations.From(0);
    const int64_t first = group << p_.group_shift;
    Floats largest = {};
    for (int64_t chunk = first; chunk < EndOf(group); ++chunk) {
      for (const Floats& values : x[chunk].vectors) largest = Max(largest, Abs(values));
    }
    const int exponent = std::clamp<int>(BitCast<uint32_t>(Reduce(largest, Max)) >> 23,
                                         kLeastExponent, kMostExponent);
    const float unit = BitCast<float>((exponent + 1 - kMagnitudeBits) << 23), inverse = 1 / unit;

    Words sums = {};
    Ints is_inexact = {};
    for (int64_t chunk = first; chunk < EndOf(group); ++chunk) {
      Floats integers[2];  // Their bits.
      for (int i = 0; i < 2; ++i) {
        const Floats values = x[chunk].vectors[i];
        const Ints whole = Truncated(Select(Abs(values) < kInfinity, values * inverse, Floats{}));
        is_inexact |= __builtin_convertvector(whole, Floats) * unit != values;
        sums += BitCast<Words>(whole);
        // With these carries, each of the low three bytes is a signed limb.
        integers[i] = BitCast<Floats>((whole + 0x808080) ^ 0x808080);
      }
      StoreLimbs(Shuffle<PlaceOf<0>>(integers[0], integers[1]), chunks_[chunk].bytes[0]);
      StoreLimbs(Shuffle<PlaceOf<1>>(integers[0], integers[1]), chunks_[chunk].bytes[1]);
    }
    const bool is_exact =
        _mm512_test_epi32_mask(BitCast<__m512i>(is_inexact), BitCast<__m512i>(is_inexact)) == 0;
    groups_[group] = {AddAcross<2 * kQuadLanes>(AddAcross<kQuadLanes>(sums)), is_exact ? unit : 0};
  }

  static void StoreLimbs(Floats bits, float (&limbs)[kLimbs][kQuadLanes]) {
    for (int limb = 0; limb < kLimbs; ++limb) {
      const auto shifted = BitCast<__m512i>(BitCast<Words>(bits) >> 8 * limb);
      const __m128i bytes = _mm512_maskz_cvtepi32_epi8(kAllLanes, shifted);
      std::memcpy(limbs[limb], &bytes, sizeof bytes);
    }
  }

  const QuantizedProblem& p_;
  const bool is_used_;
  const Scratch<Chunk> chunks_;
  const Scratch<Group> groups_;
};

#else

template <class Format>
struct FixedPointRow {
  static constexpr bool kExists = false;

  explicit FixedPointRow(const QuantizedProblem&) {}
};

#endif

}  // namespace infiniops::cpu
