// One warp's product of an octet, which is 8 rows of an expert's weights, and one row of
// activations. The weights go from global memory straight into registers, a batch of steps along K
// at a time.
#pragma once

#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/gemm/quantized/decoder.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::experts {

using gemm::quantized::kOctetRows;

// The values or the scales of all experts.
struct ExpertArray {
  const char* data;
  int64_t layer_stride, expert_stride, octet_stride;  // In bytes.

  static ExpertArray Of(const Tensor& array, int matrix_rank, int rows_in_index) {
    if (!array.present) return {};
    const int64_t size = SizeOf(array.dtype);
    return {array.as<const char>(), array.stride(0) * size, array.stride(-matrix_rank - 1) * size,
            array.stride(-matrix_rank) * size * (kOctetRows / rows_in_index)};
  }

  __device__ __forceinline__ const char* Octet(int layer, int expert, int octet) const {
    return data + layer * layer_stride + expert * expert_stride + octet * octet_stride;
  }
};

struct ExpertWeights {
  ExpertArray values, scales;
  gemm::quantized::ScaleFormat format;
  int size_k;

  static ExpertWeights Of(const ExpertMatrices& matrices) {
    const int size_k = matrices.size_k();
    if (!matrices.is_quantized()) return {ExpertArray::Of(matrices.values, 2, 1), {}, {}, size_k};
    return {ExpertArray::Of(matrices.values, 3, kOctetRows),
            ExpertArray::Of(matrices.scales, 3, kOctetRows),
            gemm::quantized::ScaleFormat::Of(matrices.QuantizedProduct({}, {})), size_k};
  }
};

// A batch's part of the row of activations, with zeros past its end.
struct Activations {
  const uint4* packets;
  int count;

  __device__ __forceinline__ ptx::Fragment At(int packet, bool wanted = true) const {
    return BitCast<ptx::Fragment>(wanted && packet < count ? packets[packet] : uint4{});
  }
};

// A step is two loads, which each take a cache line from four rows.
template <class Element>
class DenseDot {
 public:
  using T = Element;
  static constexpr int kStepK = 64, kSteps = 8;
  static constexpr int kBlocks = 2;  // On an SM, which bounds the registers.

  __device__ __forceinline__ DenseDot(const ExpertWeights& weights, int layer, int expert,
                                      int octet)
      : half_(weights.values.octet_stride / 2),
        row_(weights.values.Octet(layer, expert, octet) +
             threadIdx.x % kWarpSize / 8 * (half_ / 4)) {}

  __device__ __forceinline__ void Load(int first_k, int end_k) {
    const int k = first_k + threadIdx.x % 8 * gemm::kPacketK;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const T* const source = reinterpret_cast<const T*>(row_ + i % 2 * half_) + k + i / 2 * kStepK;
      loaded_[i] =
          ptx::LoadStreaming(reinterpret_cast<const uint4*>(source), k + i / 2 * kStepK < end_k);
    }
  }

  __device__ __forceinline__ void Multiply(const Activations& x) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const ptx::Fragment own = x.At(i / 2 * 8 + threadIdx.x % 8);
      const auto weights = BitCast<ptx::Fragment>(loaded_[i]);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const float2 a = UnpackPair<T>(own.part[word]), b = UnpackPair<T>(weights.part[word]);
        sums_[i % 2] = fmaf(a.y, b.y, fmaf(a.x, b.x, sums_[i % 2]));
      }
    }
  }

  __device__ __forceinline__ void StoreSums(float* rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int gap = 1; gap < 8; gap *= 2)
        sums_[half] += __shfl_xor_sync(kFullWarp, sums_[half], gap);
      if (threadIdx.x % 8 == 0) rows[4 * half + threadIdx.x % kWarpSize / 8] = sums_[half];
    }
  }

 private:
  int64_t half_;
  const char* row_;
  uint4 loaded_[2 * kSteps];
  float sums_[2] = {};
};

// A step is one load of four cells, in which lane `t` of a quad takes its row of cell `t`.
//
// Two steps are the upper and the lower rows of mma's first operand. The second has a column for
// each of their eight cells, with zeros where the other cells' values lie. So each lane gets the
// sums of just its own two cells, and applies their scales to them. No weight is rounded.
template <class Element, bool kFp8>
class QuantizedDot {
 public:
  using T = Element;
  static constexpr int kCellK = gemm::quantized::kChunkK >> kFp8;
  static constexpr int kStepK = 4 * kCellK, kSteps = 8, kBlocks = 3;

  __device__ __forceinline__ QuantizedDot(const ExpertWeights& weights, int layer, int expert,
                                          int octet)
      : format_(weights.format),
        reader_(weights.format),
        packet_(reinterpret_cast<const uint4*>(weights.values.Octet(layer, expert, octet)) +
                threadIdx.x % kWarpSize),
        records_(weights.scales.Octet(layer, expert, octet)) {}

  __device__ __forceinline__ void Load(int first_k, int end_k) {
    const int first = static_cast<unsigned>(first_k) / kCellK,
              end = static_cast<unsigned>(end_k) / kCellK;
    const int cell = first + threadIdx.x % 4,
              loaded_cell = first + threadIdx.x % kWarpSize / kOctetRows;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      loaded_[i] =
          ptx::LoadStreaming(packet_ + (first + 4 * i) * kOctetRows, loaded_cell + 4 * i < end);
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const char* const record = records_ + format_.OffsetOf(min(cell + 4 * i, end - 1) >> kFp8);
      scales_[i] = reader_.WordInGlobal(record);
      if (!kFp8 && format_.has_zeros)
        zeros_[i] = reader_.WordInGlobal(record + format_.record_bytes / 2);
    }
  }

  __device__ __forceinline__ void Multiply(const Activations& x) {
    constexpr int kCellPackets = kCellK / gemm::kPacketK;
    const int cell = threadIdx.x % 4, column = threadIdx.x % kWarpSize / 4;
    Decode decoder = Decode::Plain();
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      if (4 * step * kCellPackets >= x.count) break;
      ptx::Fragment own[kCellPackets];
#pragma unroll
      for (int i = 0; i < kCellPackets; ++i) {
        const int packet = (4 * (step + column % 2) + cell) * kCellPackets + i;
        own[i] = x.At(packet, column / 2 == cell);
      }
      if (!kFp8 && format_.has_zeros) {
        decoder.SetZero(0, reader_.Widen(zeros_[step]));
        decoder.SetZero(1, reader_.Widen(zeros_[step + 1]));
      }
      const uint4 upper = OwnCell(loaded_[step]), lower = OwnCell(loaded_[step + 1]);
      const ptx::Fragment pieces[] = {{{upper.x, lower.x, upper.y, lower.y}},
                                      {{upper.z, lower.z, upper.w, lower.w}}};
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 2 * Decode::kPieceChunks; ++i) {
        ptx::Fragment operands[2];
        decoder.template Decode<false>(pieces[i / Decode::kPieceChunks], i % Decode::kPieceChunks,
                                       operands);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int word = kFp8 ? 2 * i + j : i, packet = kFp8 ? 0 : 2 * j;
          ptx::Mma<T>(sums, operands[j], own[packet].part[word], own[packet + 1].part[word]);
        }
      }
      sum_ = fmaf(sums[0], reader_.Widen(scales_[step]), sum_);
      sum_ = fmaf(sums[3], reader_.Widen(scales_[step + 1]), sum_);
    }
  }

  __device__ __forceinline__ void StoreSums(float* rows) {
    sum_ += __shfl_xor_sync(kFullWarp, sum_, 1);
    sum_ += __shfl_xor_sync(kFullWarp, sum_, 2);
    if (threadIdx.x % 4 == 0) rows[threadIdx.x % kWarpSize / 4] = sum_ * Decode::kUnscaledFactor;
  }

 private:
  using Decode = gemm::quantized::Decoder<T, kFp8>;

  // The lanes load in the order of memory, since loading in this order measured slower.
  static __device__ __forceinline__ uint4 OwnCell(uint4 loaded) {
    const int source = threadIdx.x % 4 * kOctetRows + threadIdx.x % kWarpSize / 4;
    const auto take = [&](uint32_t word) { return __shfl_sync(kFullWarp, word, source); };
    return {take(loaded.x), take(loaded.y), take(loaded.z), take(loaded.w)};
  }

  const gemm::quantized::ScaleFormat& format_;
  gemm::quantized::ScaleReader reader_;
  const uint4* packet_;
  const char* records_;
  uint4 loaded_[kSteps];
  uint32_t scales_[kSteps], zeros_[kSteps];
  float sum_ = 0;
};

template <class Dot>
constexpr int kBatchK = Dot::kSteps * Dot::kStepK;

// Multiplies a range of K, which starts on a step. It requests the first weights before it waits
// for the previous kernel. `sink` is a word of shared memory for each lane.
template <class Dot>
__device__ __forceinline__ void MultiplyRange(Dot& dot, const uint4* x, int first_k, int end_k,
                                              uint32_t sink) {
  constexpr int kSectorK = 16;
#pragma unroll 1
  for (int k = first_k; k < end_k; k += kBatchK<Dot>) {
    dot.Load(k, end_k);
    ptx::WaitForPreviousKernel();
    const Activations batch{x + k / gemm::kPacketK, (end_k - k) / gemm::kPacketK};
#pragma unroll
    for (int first = 0; first < kBatchK<Dot>; first += kWarpSize * kSectorK) {
      const int packet = (first + threadIdx.x % kWarpSize * kSectorK) / gemm::kPacketK;
      if (packet < batch.count) ptx::PrefetchToL1(batch.packets + packet, sink);
    }
    dot.Multiply(batch);
  }
  ptx::CommitCopies();
  ptx::WaitForCopies<0>();
}

}  // namespace infiniops::cuda::experts
