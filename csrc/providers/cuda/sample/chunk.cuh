// One chunk of a row's logits, held by a warp.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/ptx/scalar.cuh"
#include "providers/cuda/sample/block.cuh"

namespace infiniops::cuda::sampling {

constexpr int kChunk = Sample::kChunk;

__device__ __forceinline__ float Weight(float logit, float largest, float scale) {
  return ptx::Exp2((logit - largest) * (scale * kLog2E));
}

// The best token and the masses of one chunk. The masses are relative to the chunk's own largest
// logit.
struct alignas(16) ChunkSummary {
  SortKey best;
  float raw_mass, mass;
};

// One chunk of logits in a warp's registers. A lane has the same tokens however the row is aligned,
// and -inf past the end of the row.
struct WarpLogits {
  static constexpr int kLaneTokens = kChunk / kWarpSize;

  float logits[kLaneTokens];
  uint32_t start;

  template <class T>
  __device__ __forceinline__ WarpLogits(const T* row, int vocabulary, int chunk)
      : start(chunk * kChunk + Lane() * kLaneTokens) {
    constexpr int kWidth = kPacketBytes / sizeof(T);
    if (reinterpret_cast<uintptr_t>(row) % kPacketBytes == 0 && start + kLaneTokens <= vocabulary) {
#pragma unroll
      for (int first = 0; first < kLaneTokens; first += kWidth) {
        const auto packet = Packet<T, kWidth>::Load(row + start + first);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) logits[first + i] = packet[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLaneTokens; ++i) {
        logits[i] = start + i < vocabulary ? static_cast<float>(row[start + i]) : -INFINITY;
      }
    }
  }

  __device__ __forceinline__ SortKey sort_key(int i) const {
    return SortKeyOf(logits[i], start + i);
  }

  __device__ __forceinline__ SortKey Best() const {
    float top = logits[0];
    int first = 0;
#pragma unroll
    for (int i = 1; i < kLaneTokens; ++i) {
      // A NaN beats every number, and nothing beats a NaN.
      if (!(logits[i] <= top) && top == top) top = logits[i], first = i;
    }
    return WarpHighest(SortKeyOf(top, start + first));
  }

  // Compares floats, which is cheaper than making sort keys. Rows with a NaN never get here.
  __device__ __forceinline__ void DropBelow(SortKey cutoff) {
    const uint32_t last_tie = IndexOf(cutoff);
    const float tie = ValueOf(cutoff), above = ValueOf(SortKeyOfRank(RankOf(cutoff) + 1, 0));
    const float least = start <= last_tie ? tie : above;
#pragma unroll
    for (float& logit : logits) logit = logit >= least ? logit : -INFINITY;
    if (!__any_sync(kFullWarp, last_tie - start < kLaneTokens)) return;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {  // The ties that are kept end in this chunk.
      if (start + i > last_tie && logits[i] == tie) logits[i] = -INFINITY;
    }
  }

  __device__ __forceinline__ float Mass(float largest, float scale) const {
    float sum = 0;
#pragma unroll
    for (float logit : logits) sum += Weight(logit, largest, scale);
    return WarpSum(sum);
  }

  __device__ __forceinline__ ChunkSummary Summary(float scale) const {
    ChunkSummary summary{Best()};
    const float largest = fmaxf(ValueOf(summary.best), -FLT_MAX);  // All may be -inf.
    summary.mass = summary.raw_mass = Mass(largest, 1);
    if (scale != 1 && scale <= FLT_MAX) summary.mass = Mass(largest, scale);
    return summary;
  }
};

// How a kernel that summarises chunks shares them among its warps.
struct SummaryGrid {
  static constexpr int kWarps = 8;

  int chunks;
  Divisor row_blocks;

  static SummaryGrid Of(int64_t rows, int vocabulary) {
    constexpr int64_t kBlocksWanted = 1024;
    const int chunks = CeilDiv(vocabulary, kChunk);
    return {chunks,
            Divisor::Of(std::clamp<int64_t>(kBlocksWanted / rows, 1, CeilDiv(chunks, kWarps)))};
  }

  LaunchShape Shape(int64_t rows) const {
    return {rows * row_blocks.value, dim3(kWarps * kWarpSize)};
  }

  __device__ __forceinline__ int64_t Row() const { return row_blocks.Quotient(blockIdx.x); }

  template <class Body>
  __device__ __forceinline__ void ForOwnChunks(Body body) const {
    const int first = row_blocks.Remainder(blockIdx.x) * kWarps + WarpIndex();
    for (int chunk = first; chunk < chunks; chunk += row_blocks.value * kWarps) body(chunk);
  }
};

}  // namespace infiniops::cuda::sampling
