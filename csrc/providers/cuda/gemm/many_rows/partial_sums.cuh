// How a block hands its partial sums to the block that finishes their tile, through the workspace.
#pragma once

#include "providers/cuda/gemm/many_rows/shared_memory.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::gemm::many_rows {

struct PartialSums {
  // The workspace arrives full of junk, and clearing the flags would take a launch. So a raised
  // flag is 64 bits that occur nowhere else (NaNs, in every float type), and its reader lowers it.
  static constexpr uint64_t kRaised = 0xFFFB'7FD9'FFCD'7FE7;

  char* workspace;
  int groups;  // Of a tile.

  // For the consumers. Each thread's sums go to the same thread of the other block.
  template <int kEights>
  __device__ __forceinline__ void Write(const Sums<kEights>& sums) const {
    float4* const own = SumsOf(blockIdx.x);
#pragma unroll
    for (int j = 0; j < kEights; ++j) {
      if (j / 2 >= groups) break;
      __stcg(own + j * kConsumers, make_float4(sums[j][0], sums[j][1], sums[j][2], sums[j][3]));
    }
  }

  // For one thread, once the consumers have written.
  __device__ __forceinline__ void Announce() const {
    ptx::StoreRelease(FlagOf(blockIdx.x), kRaised);
  }

  // For one thread, before the consumers add.
  __device__ __forceinline__ void Await(const Segment& segment) const {
    for (int before = 1; before <= segment.contributors; ++before) {
      uint64_t* const flag = FlagOf(blockIdx.x - kPairBlocks * before);
      while (ptx::LoadAcquire(flag) != kRaised) __nanosleep(40);
      *flag = 0;
    }
  }

  // For the consumers. The order is fixed, so the same call gives the same bits.
  template <int kEights>
  __device__ __forceinline__ void AddTo(Sums<kEights>& sums, const Segment& segment) const {
    constexpr int kInFlight = std::min(kEights, 16);
#pragma unroll 1
    for (int before = 1; before <= segment.contributors; ++before) {
      const float4* const other = SumsOf(blockIdx.x - kPairBlocks * before);
#pragma unroll
      for (int first = 0; first < kEights; first += kInFlight) {
        if (first / 2 >= groups) break;
        float4 parts[kInFlight] = {};
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          if ((first + j) / 2 < groups) parts[j] = __ldcg(other + (first + j) * kConsumers);
        }
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          float (&four)[4] = sums[first + j];
          four[0] += parts[j].x, four[1] += parts[j].y, four[2] += parts[j].z,
              four[3] += parts[j].w;
        }
      }
    }
  }

 private:
  using Workspace = ManyRowsWorkspace;

  __device__ __forceinline__ uint64_t* FlagOf(int block) const {
    return reinterpret_cast<uint64_t*>(workspace + block * Workspace::kFlagBytes);
  }

  __device__ __forceinline__ float4* SumsOf(int block) const {
    char* const all = workspace + Workspace::kMaxBlocks * Workspace::kFlagBytes;
    return reinterpret_cast<float4*>(all) + block * 2 * groups * kConsumers + threadIdx.x;
  }
};

}  // namespace infiniops::cuda::gemm::many_rows
