// Rows of 16-bit channels in shared memory, and how a warp fills and reads them.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/ptx/async_copy.cuh"
#include "providers/cuda/ptx/mma.cuh"

namespace infiniops::cuda::attention {

constexpr int kChunkChannels = 8;  // One 16-byte chunk.

// Rows of `kDim` channels. Within each 128 bytes, chunk c of row r is kept at c ^ (r % 8), so the
// eight rows that ldmatrix reads together lie in different banks.
template <int kDim>
struct SharedTile {
  static_assert(kDim % 64 == 0);
  static constexpr int kRowBytes = 2 * kDim;

  uint32_t base;  // A multiple of 128.

  // `rows` is a multiple of 8, which keeps the pattern.
  __device__ __forceinline__ SharedTile Skip(int rows) const { return {base + rows * kRowBytes}; }

  // Chunk `lane_chunk + chunk` of row `lane_row + row`. The lane's part is computed once, and the
  // rest folds into the instruction: `row` and `chunk` are constants with no bit of the lane's.
  __device__ __forceinline__ uint32_t Address(int lane_row, int lane_chunk, int row,
                                              int chunk) const {
    const uint32_t lane_part = base + lane_row * kRowBytes + 16 * (lane_chunk ^ lane_row % 8);
    return (lane_part ^ 16 * ((chunk ^ row) % 8)) + row * kRowBytes + 128 * (chunk / 8);
  }

  // The 16x16 block at (16 * row_step, 16 * channel_step), as an A operand.
  __device__ __forceinline__ ptx::Fragment LoadA(int row_step, int channel_step) const {
    const int lane = threadIdx.x % kWarpSize;
    return ptx::LoadMatrices(Address(lane % 16, lane / 16, 16 * row_step, 2 * channel_step));
  }

  // The same block as two B operands, summed over channels: rows 0 to 7, then 8 to 15.
  __device__ __forceinline__ ptx::Fragment LoadB(int row_step, int channel_step) const {
    const int lane = threadIdx.x % kWarpSize;
    return ptx::LoadMatrices(
        Address(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * row_step, 2 * channel_step));
  }

  // The same block as two B operands, summed over rows: channels 0 to 7, then 8 to 15.
  __device__ __forceinline__ ptx::Fragment LoadBTransposed(int row_step, int channel_step) const {
    const int lane = threadIdx.x % kWarpSize;
    return ptx::LoadMatricesTransposed(
        Address(lane % 16, lane / 16, 16 * row_step, 2 * channel_step));
  }

  // Starts to copy rows `row` to `row + 3`, eight lanes a row. `source` is the lane's row.
  // Rows that are not `wanted`, and channels from `head_size` on, become zeros.
  template <class T>
  __device__ __forceinline__ void FillFourRows(int row, const T* source, bool wanted,
                                               int head_size) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int chunk = 0; chunk < kDim / kChunkChannels; chunk += 8) {
      const int channel = (chunk + lane % 8) * kChunkChannels;
      ptx::CopyAsync(Address(lane / 8, lane % 8, row, chunk), source + channel,
                     wanted && channel < head_size);
    }
  }
};

// What lane l of a warp knows, for the lanes that fill row l in FillFourRows(row, ...).
__device__ __forceinline__ int OfFilledRow(int value, int row) {
  return __shfl_sync(kFullWarp, value, row + threadIdx.x % kWarpSize / 8);
}

}  // namespace infiniops::cuda::attention
