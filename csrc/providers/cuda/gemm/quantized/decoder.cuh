// Turns packed words into tensor-core operands of a 16-bit type, by bit operations that every GPU
// has. Both formats read some bits of a word as subnormal numbers, which saves shifts.
#pragma once

#include "providers/cuda/gemm/quantized/packed.cuh"
#include "providers/cuda/ptx/mma.cuh"

namespace infiniops::cuda::gemm::quantized {

// The decoder for one group of a tile. A lane has a row of each octet.
//
// `kOneStep` is for scaled int4 in bfloat16 with the default zero. That zero times a scale is
// exact, so one multiply-add both removes it and scales.
template <class Element, bool kIsFp8, bool kOneStep = false>
struct Decoder {
  using T = Element;
  static constexpr bool kFp8 = kIsFp8;
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  static constexpr int kChunkBytes = kCellBytes << kFp8, kPieceChunks = kPieceBytes / kChunkBytes;
  // What the products of the decoded values, with or without their scales, must be multiplied by.
  // In bfloat16, that leaves room for large scales.
  static constexpr float kScaledFactor = kOneStep || (kFp8 && !kIsHalf) ? 0x1p48f : 1;
  static constexpr float kUnscaledFactor = kFp8 ? (kIsHalf ? 256 : 1) : (kIsHalf ? 1 : 64);

  float scales[2];
  uint32_t biases[2][2];       // They take the zero off the low and the high nibbles of a row.
  uint32_t multipliers[2][2];  // The second is for the high nibbles, with kOneStep.

  // The second octet's record is `gap_bytes` after the first's.
  static __device__ __forceinline__ Decoder Read(const ScaleFormat& format,
                                                 const ScaleReader& reader, uint32_t record,
                                                 int gap_bytes) {
    Decoder decoder = Plain();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      decoder.scales[row] = reader.Scale(record + row * gap_bytes);
      // A whole row's scale is left to the sums, so that it is not rounded.
      const uint32_t multiplier = Twice((format.is_whole_row() ? 1 : decoder.scales[row]) *
                                        static_cast<float>(kShrinking / kScaledFactor));
      decoder.multipliers[row][0] = multiplier;
      if constexpr (kOneStep) {
        decoder.multipliers[row][1] = Multiply(multiplier, 0x3D803D80);  // 1/16.
        decoder.biases[row][0] = Multiply(multiplier, 0x80088008);       // -8 units of 2^-133.
      }
    }
    if (!kFp8 && !kOneStep && format.has_zeros) decoder.ReadZeros(reader, record, gap_bytes);
    return decoder;
  }

  // For values that are not scaled, and have the default zero.
  static __device__ __forceinline__ Decoder Plain() {
    Decoder decoder;
#pragma unroll
    for (int row = 0; row < 2; ++row) decoder.SetZero(row, QuantizedGemm::kDefaultZero);
    return decoder;
  }

  __device__ __forceinline__ void SetZero(int row, float zero) {
    biases[row][0] = Twice(kIsHalf ? -1024 - zero : zero * -0x1p-6f);
    biases[row][1] = kIsHalf ? Twice(-64 - zero) : biases[row][0];
  }

  __device__ __forceinline__ void ReadZeros(const ScaleReader& reader, uint32_t record,
                                            int gap_bytes) {
#pragma unroll
    for (int row = 0; row < 2; ++row) SetZero(row, reader.Zero(record + row * gap_bytes));
  }

  // What the sums of a lane's row are multiplied by in the end, if the values were scaled.
  __device__ __forceinline__ float FinalFactor(const ScaleFormat& format, int row) const {
    return kScaledFactor * (format.is_whole_row() ? scales[row] : 1);
  }

  // The two operands of a piece's chunk. Unless they are `kScaled`, they are exact.
  template <bool kScaled>
  __device__ __forceinline__ void Decode(const ptx::Fragment& piece, int chunk,
                                         ptx::Fragment* operands) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i % 2, pair = i / 2;
      uint32_t values;
      if constexpr (kFp8) {
        values = Float8Pair(piece.part[pair / 2 * 2 + row], pair % 2);
        if (!kScaled && !kIsHalf) values = Multiply(values, 0x7B807B80);  // 2^120.
      } else {
        values = Int4Pair(piece.part[2 * chunk + row] >> pair / 2 * 8, pair % 2, row);
      }
      operands[i / 4].part[i % 4] =
          kScaled && !kOneStep ? Multiply(values, multipliers[row][0]) : values;
    }
  }

 private:
  // Before their multipliers, the values are too small by this factor.
  static constexpr double kShrinking = kOneStep           ? 0x1p133
                                       : kFp8 && !kIsHalf ? 0x1p120
                                                          : kUnscaledFactor;

  static __device__ __forceinline__ uint32_t Twice(float value) {
    return PackPair<T>(value, value);
  }

  static __device__ __forceinline__ uint32_t Multiply(uint32_t a, uint32_t b) {
    return BitCast<uint32_t>(__hmul2(BitCast<Pair>(a), BitCast<Pair>(b)));
  }

  static __device__ __forceinline__ uint32_t MultiplyAdd(uint32_t a, uint32_t b, uint32_t c) {
    return BitCast<uint32_t>(__hfma2(BitCast<Pair>(a), BitCast<Pair>(b), BitCast<Pair>(c)));
  }

  // In float16, a nibble becomes 1,024 plus itself or 16 times itself. In bfloat16, the low byte
  // counts units of 2^-133.
  __device__ __forceinline__ uint32_t Int4Pair(uint32_t word, int is_high, int row) const {
    const uint32_t mask = is_high ? 0x00F000F0 : 0x000F000F;
    const uint32_t bits = kIsHalf ? ptx::MaskAndSet(word, mask, 0x64006400) : word & mask;
    const uint32_t factor = kIsHalf ? (is_high ? 0x2C002C00 : 0x3C003C00)   // 1/16 and 1.
                                    : (is_high ? 0x7D007D00 : 0x7F007F00);  // 2^123 and 2^127.
    return kOneStep ? MultiplyAdd(bits, multipliers[row][is_high], biases[row][0])
                    : MultiplyAdd(bits, factor, biases[row][is_high]);
  }

  // It moves the exponent and the mantissa into place, and so leaves the exponent's bias wrong.
  static __device__ __forceinline__ uint32_t Float8Pair(uint32_t word, int is_high) {
    const uint32_t sign_extended = ptx::Permute(word, is_high ? 0xB3A2 : 0x9180);
    return kIsHalf ? sign_extended << 7 & 0xBF80BF80 : sign_extended << 4 & 0x87F087F0;
  }
};

}  // namespace infiniops::cuda::gemm::quantized
