// Puts a few whole rows of activations in shared memory, and applies any folded norms on the way.
#pragma once

#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::gemm::quantized {

// The sum of all threads' values. `warp_sums` is shared memory that no thread still reads.
__device__ __forceinline__ float BlockSum(float value, float* warp_sums) {
  const int lane = threadIdx.x % kWarpSize;
  value = WarpSum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return WarpSum(lane * kWarpSize < blockDim.x ? warp_sums[lane] : 0);
}

template <class T>
struct StagedRows {
  static constexpr int kMaxNormRows = 2;  // With more, a kernel of its own is faster.
  // For BlockSum: one for each row's norm, and one for the norm of its branch.
  static constexpr int kSumsBytes = 2 * kMaxNormRows * kWarpSize * sizeof(float);

  Matrix<const uint4> activations;
  FoldedNorm<T> norm;
  BranchNorm branch;
  int rows, packets;
  int padded_packets;  // Those past a row's end are zeros.

  // An odd number of packets keeps the rows in different banks.
  INFINIOPS_HOST_DEVICE int pitch() const { return padded_packets + 1; }

  // For all threads. It waits for the previous kernel, and the rows can be read after a barrier.
  __device__ __forceinline__ void Stage(uint4* target, float* sums) const {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const int packet = packets + threadIdx.x;
      if (packet < padded_packets) target[row * pitch() + packet] = {};
    }
    if (norm.present()) return StageNormed(target, sums);
    ptx::WaitForPreviousKernel();
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
#pragma unroll 1
      for (int packet = threadIdx.x; packet < packets; packet += blockDim.x) {
        ptx::CopyAsync(ptx::SharedAddress(target + row * pitch() + packet),
                       activations[row] + packet, true);
      }
    }
    ptx::CommitCopies();
    ptx::WaitForCopies<0>();
  }

 private:
  static constexpr int kHeld = 2;
  using Packets = uint4[kHeld];

  __device__ __forceinline__ void Load(const uint4* source, int first, uint4 otherwise,
                                       Packets& loaded) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int packet = first + i * blockDim.x;
      loaded[i] = source && packet < packets ? source[packet] : otherwise;
    }
  }

  // A thread takes the same packets in every pass, so only the squares are shared.
  template <class Visit>
  __device__ __forceinline__ void Pass(Visit visit) const {
#pragma unroll 1
    for (int first = threadIdx.x; first < packets; first += kHeld * blockDim.x) visit(first);
  }

  template <class Visit>
  __device__ __forceinline__ void ForHeld(int first, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (const int packet = first + i * blockDim.x; packet < packets) visit(i, packet);
    }
  }

  __device__ __forceinline__ void StageNormed(uint4* target, float* sums) const {
    Packets factors, branch_factors;
    Load(norm.weight, threadIdx.x, norm.Ones(), factors);
    Load(branch.weight, threadIdx.x, norm.Ones(), branch_factors);
    ptx::WaitForPreviousKernel();
#pragma unroll 1
    for (int row = 0; row < rows; ++row, target += pitch(), sums += 2 * kWarpSize) {
      const auto reload = [&](const uint4* weight, int first, Packets& held) {
        if (row > 0 || first >= blockDim.x) Load(weight, first, norm.Ones(), held);
      };
      Packets added, old;
      float squares = 0, branch_scale = 0;
      if (branch.present) {
        Pass([&](int first) {
          Load(norm.input[row], first, {}, added);
          ForHeld(first, [&](int i, int) { squares += norm.Squares(added[i]); });
        });
        branch_scale = norm.Scale(BlockSum(squares, sums + kWarpSize), branch.epsilon);
        squares = 0;
      }
      Pass([&](int first) {
        Load(norm.input[row], first, {}, added);
        Load(norm.residual[row], first, {}, old);
        if (branch.present) {
          reload(branch.weight, first, branch_factors);
          ForHeld(first, [&](int i, int) {
            added[i] = norm.Scaled(added[i], branch_scale, branch_factors[i], branch.weight_offset);
          });
        }
        ForHeld(first, [&](int i, int packet) {
          squares += norm.Squares(target[packet] = norm.Add(added[i], old[i]));
        });
      });
      const float scale = norm.Scale(BlockSum(squares, sums), norm.epsilon);
      Pass([&](int first) {
        reload(norm.weight, first, factors);
        ForHeld(first, [&](int i, int packet) {
          const uint4 sum = target[packet];
          const uint4 normed = norm.Scaled(sum, scale, factors[i], norm.weight_offset);
          target[packet] = normed;
          if (blockIdx.x > 0) return;
          norm.out[row][packet] = normed;
          if (norm.sum.data) norm.sum[row][packet] = sum;
        });
      });
    }
  }
};

}  // namespace infiniops::cuda::gemm::quantized
