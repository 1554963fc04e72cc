// Decodes packed weights to floats, before their scales.
//
// The words of a cell are read as they lie, so a vector holds a quad of lanes for each of
// kLanes / 4 rows of the weights. A chunk takes kChunkSteps steps to decode. Step 2p + e gives lane
// t of each quad its row's value 8p + 2t + e. The activations are put in that order once, and four
// of them are broadcast across the quads, so the weights are never transposed.
#pragma once

#include "ops/quantized_gemm.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

constexpr int kQuadLanes = 4, kQuads = kLanes / kQuadLanes;
constexpr int kChunkSteps = QuantizedGemm::kChunkK / kQuadLanes;

// The order of the steps: of every 8 values, the even ones and then the odd ones.
constexpr int StepOrder(int position) {
  return position / 8 * 8 + position % 4 * 2 + position / 4 % 2;
}

inline Words LoadWords(const uint32_t* source) {
  Words words;
  std::memcpy(&words, source, sizeof words);
  return words;
}

template <bool kHasZerosValue>
struct Int4Format {
  static constexpr bool kHasZeros = kHasZerosValue;
  static constexpr int kChunkWords = QuantizedGemm::kCellWords;
  static constexpr float kScaleFactor = 1;

  // `zeros` is read only if the weights have them.
  INFINIOPS_INLINE static Floats Decode(const uint32_t* chunk, int step, Floats zeros) {
    constexpr float kZero = QuantizedGemm::kDefaultZero;
    const int shift = 4 * (step / 2);
    const Words words = LoadWords(chunk) >> 16 * (step % 2);
#ifdef __AVX512F__
    // vpermps looks the nibble up, and ignores the bits above it.
    constexpr Floats kNibbles = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats values = _mm512_maskz_permutexvar_ps(kAllLanes, BitCast<__m512i>(words >> shift),
                                                      kHasZeros ? kNibbles : kNibbles - kZero);
    return kHasZeros ? values - zeros : values;
#else
    // The nibble stays where it is. The multiplication that brings it down is exact, and fuses
    // with the subtraction.
    const Floats raised = __builtin_convertvector(BitCast<Ints>(words & 15u << shift), Floats);
    return raised * (1.0f / (1 << shift)) - (kHasZeros ? zeros : Splat(kZero));
#endif
  }
};

// Neither version goes through a subnormal float, since XLA's threads flush those to zero.
struct Fp8Format {
  static constexpr bool kHasZeros = false;
  static constexpr int kChunkWords = 2 * QuantizedGemm::kCellWords;

#ifdef __AVX2__
  // Moved into the fields of a float16, the bits of an e4m3 value mean 1/256 of it.
  static constexpr float kScaleFactor = 256;

  INFINIOPS_INLINE static Floats Decode(const uint32_t* chunk, int step, Floats) {
    using Pairs = int16_t __attribute__((vector_size(sizeof(Words))));
    const Words words = LoadWords(chunk + step / 4 * QuantizedGemm::kCellWords);
    const auto pairs = BitCast<Pairs>(LowPairsFirst(words));
    const Pairs halves = (step % 2 ? pairs : pairs << 8) >> 1 & static_cast<int16_t>(0xBF80);
#ifdef __AVX512F__
    const auto all = BitCast<__m512i>(halves);
    return _mm512_maskz_cvtph_ps(kAllLanes, step / 2 % 2
                                                ? _mm512_maskz_extracti64x4_epi64(0xF, all, 1)
                                                : _mm512_maskz_extracti64x4_epi64(0xF, all, 0));
#else
    const auto all = BitCast<__m256i>(halves);
    return _mm256_cvtph_ps(step / 2 % 2 ? _mm256_extracti128_si256(all, 1)
                                        : _mm256_castsi256_si128(all));
#endif
  }

  // The low 16 bits of every word, and then the high 16.
  INFINIOPS_INLINE static Words LowPairsFirst(Words words) {
#ifdef __AVX512F__
    const __m512i order =
        _mm512_set_epi16(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1, 30, 28, 26, 24,
                         22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    return BitCast<Words>(_mm512_permutexvar_epi16(order, BitCast<__m512i>(words)));
#else
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    return BitCast<Words>(_mm256_permute4x64_epi64(
        _mm256_shuffle_epi8(BitCast<__m256i>(words), order), _MM_SHUFFLE(3, 1, 2, 0)));
#endif
  }
#else
  static constexpr float kScaleFactor = 1;

  INFINIOPS_INLINE static Floats Decode(const uint32_t* chunk, int step, Floats) {
    const Words top = LoadWords(chunk + step / 4 * QuantizedGemm::kCellWords) << 8 * (3 - step % 4);
    const auto normal = BitCast<Floats>((top >> 4 & 0x07F00000) + Float8E4M3::kExponentGap);
    // Without the leading 1 that it was given. This is the smaller only if the value is subnormal.
    const Floats subnormal = normal + normal - 0x1p-6f;
    return BitCast<Floats>(BitCast<Words>(Select(subnormal < normal, subnormal, normal)) |
                           (top & 0x80000000));
  }
#endif
};

// Calls back with a value of the weights' format.
template <class Callback>
auto DispatchFormat(const QuantizedGemm& op, Callback callback) {
  if (op.is_fp8()) return callback(Fp8Format{});
  if (op.has_zeros()) return callback(Int4Format<true>{});
  return callback(Int4Format<false>{});
}

}  // namespace infiniops::cpu
