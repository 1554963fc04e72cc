// Puts a few whole rows of activations in shared memory, and applies any folded norms on the way.
#pragma once

#include "providers/cuda/gemm/quantized/normed_rows.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::gemm::quantized {

template <class T>
struct StagedRows {
  Matrix<const uint4> activations;
  FoldedNorm<T> norm;
  BranchNorm branch;
  int rows, packets;
  int padded_packets;  // Those past a row's end are zeros.

  // An odd number of packets keeps the rows in different banks.
  INFINIOPS_HOST_DEVICE int pitch() const { return padded_packets + 1; }

  // For all threads. It waits for the previous kernel, and the rows can be read after a barrier.
  template <int kRows>
  __device__ __forceinline__ void Stage(uint4* target, float* scratch) const {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const int packet = packets + threadIdx.x;
      if (packet < padded_packets) target[row * pitch() + packet] = {};
    }
    if (norm.present()) return NormedRows<T, kRows>{norm, branch, target, pitch(), scratch}.Stage();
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
};

}  // namespace infiniops::cuda::gemm::quantized
