// Works out the folded norms of a few whole rows, into shared memory.
//
// A thread takes the same packets of every row, in every pass, so only the squares are shared. The
// rows go through each pass together, so that they wait for memory and at a barrier only once.
#pragma once

#include "providers/cuda/gemm/folded_norm.cuh"

namespace infiniops::cuda::gemm::quantized {

// For more than half of `kRows` rows, and at most all. They can be read after a barrier.
template <class T, int kRows>
struct NormedRows {
  const FoldedNorm<T>& norm;
  const BranchNorm& branch;
  uint4* target;
  int pitch;         // In packets.
  float* warp_sums;  // Shared memory for `2 * kWarpSize` values a row, to use until that barrier.

  // For all threads. It waits for the previous kernel.
  __device__ __forceinline__ void Stage() const {
    const Factors factors = LoadFactors(norm.weight), branch_factors = LoadFactors(branch.weight);
    ptx::WaitForPreviousKernel();
    if (branch.present) {
      PerRow scales;
      FindScales(branch.epsilon, warp_sums + kWarpSize * kRows, scales,
                 [&](int first, Packets& values) { Load(norm.input, first, values); });
      Scale(scales, branch_factors, branch.weight_offset, [](int, int, uint4, uint4) {});
    }

    PerRow scales;
    FindScales(norm.epsilon, warp_sums, scales, [&](int first, Packets& sums) {
      Packets old;
      Load(norm.residual, first, old);
      Load(branch.present ? Matrix<const uint4>{target, pitch} : norm.input, first, sums);
      ForHeld(first,
              [&](int i, int, int row) { sums[i][row] = norm.Add(sums[i][row], old[i][row]); });
    });
    Scale(scales, factors, norm.weight_offset, [&](int row, int packet, uint4 sum, uint4 normed) {
      // The last blocks have the least other work.
      if (blockIdx.x != max(static_cast<int>(gridDim.x) - 1 - row, 0)) return;
      norm.out[row][packet] = normed;
      if (norm.sum.data) norm.sum[row][packet] = sum;
    });
  }

 private:
  static constexpr int kHeld = kRows > 2 ? 1 : 2;  // The packets of a row that there is room for.
  using Packets = uint4[kHeld][kRows];
  using PerRow = float[kRows];

  // A norm's weight. A thread loads its first two packets before it waits.
  struct Factors {
    const uint4* weight;
    uint4 first, second;

    __device__ __forceinline__ uint4 Of(int packet) const {
      if (weight && packet >= 2 * blockDim.x) return weight[packet];
      return packet < blockDim.x ? first : second;
    }
  };

  __device__ __forceinline__ Factors LoadFactors(const uint4* weight) const {
    const auto load = [&](int packet) {
      return weight && packet < norm.packets ? weight[packet] : norm.Ones();
    };
    return {weight, load(threadIdx.x), load(threadIdx.x + blockDim.x)};
  }

  __device__ __forceinline__ bool HasRow(int row) const {
    return row <= kRows / 2 || row < norm.rows;
  }
  __device__ __forceinline__ bool Has(int row, int packet) const {
    return HasRow(row) && packet < norm.packets;
  }

  template <class Visit>
  __device__ __forceinline__ void ForHeld(int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(i, first + i * blockDim.x, row);
    }
  }

  __device__ __forceinline__ void Load(const Matrix<const uint4>& source, int first,
                                       Packets& loaded) const {
    ForHeld(first, [&](int i, int packet, int row) {
      loaded[i][row] = source.data && Has(row, packet) ? source[row][packet] : uint4{};
    });
  }

  // Puts what `gather` gives in `target`. `shared` is memory that no thread still reads.
  template <class Gather>
  __device__ __forceinline__ void FindScales(float epsilon, float* shared, PerRow& scales,
                                             Gather gather) const {
    const int lane = threadIdx.x % kWarpSize;
    PerRow squares = {};
#pragma unroll 1
    for (int first = threadIdx.x; first < norm.packets; first += kHeld * blockDim.x) {
      Packets values;
      gather(first, values);
      ForHeld(first, [&](int i, int packet, int row) {
        if (Has(row, packet)) target[row * pitch + packet] = values[i][row];
        squares[row] += norm.Squares(values[i][row]);
      });
    }
#pragma unroll
    for (float& part : squares) part = WarpSum(part);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (lane == 0) shared[threadIdx.x / kWarpSize * kRows + row] = squares[row];
    }
    __syncthreads();
    float total = 0;  // Of the row `lane % kRows`.
#pragma unroll
    for (int part = 0; part < kRows; ++part) {
      const int index = part * kWarpSize + lane;
      if (index < blockDim.x / kWarpSize * kRows) total += shared[index];
    }
#pragma unroll
    for (int gap = kRows; gap < kWarpSize; gap *= 2)
      total += __shfl_xor_sync(kFullWarp, total, gap);
    const float scale = norm.Scale(total, epsilon);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      scales[row] = kRows == 1 ? scale : __shfl_sync(kFullWarp, scale, row);
    }
  }

  // In place. It shows `keep` each packet before and after.
  template <class Keep>
  __device__ __forceinline__ void Scale(const PerRow& scales, const Factors& factors, float offset,
                                        Keep keep) const {
#pragma unroll 1
    for (int packet = threadIdx.x; packet < norm.packets; packet += blockDim.x) {
      const uint4 own_factors = factors.Of(packet);
      uint4 values[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        values[row] = target[HasRow(row) * row * pitch + packet];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const uint4 scaled = norm.Scaled(values[row], scales[row], own_factors, offset);
        if (!HasRow(row)) continue;
        target[row * pitch + packet] = scaled;
        keep(row, packet, values[row], scaled);
      }
    }
  }
};

}  // namespace infiniops::cuda::gemm::quantized
