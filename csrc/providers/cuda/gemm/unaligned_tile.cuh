// Loads [K, width] weights whose rows are not aligned to 16 bytes.
//
// Each row is copied from the aligned address at or before its start, so in shared memory it lies
// up to 7 values to the right. Each lane then reads its values one by one.
#pragma once

#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::gemm {

// A tile of such weights in shared memory.
template <class T, int kRows, int kColumns>
struct UnalignedTile {
  static constexpr int kPacketValues = kPacketBytes / sizeof(T),
                       kRowPackets = kColumns / kPacketValues + 1;
  static constexpr int kRowValues = kRowPackets * kPacketValues,
                       kBytes = kRows * kRowPackets * kPacketBytes;

  uint32_t base;
  const T* corner;  // The tile's first column, in the weights' first row.
  int64_t stride;

  // Starts to copy the rows from `first_row` on, a multiple of 8. What lies past `end_row` or
  // `columns` becomes zeros.
  template <int kThreads>
  __device__ __forceinline__ void Fill(int first_row, int end_row, int columns) const {
    const T* const top = corner + first_row * stride;
#pragma unroll
    for (int first = 0; first < kRows * kRowPackets; first += kThreads) {
      const int index = first + threadIdx.x, row = index / kRowPackets;
      if (first + kThreads > kRows * kRowPackets && index >= kRows * kRowPackets) break;
      const int column = index % kRowPackets * kPacketValues - Shift(row);
      const int bytes = max(min(columns - column, kPacketValues), 0) * sizeof(T);
      ptx::CopySomeAsync(base + index * kPacketBytes, top + (row * stride + column),
                         row < end_row - first_row ? bytes : 0);
    }
  }

  // As SharedTile::LoadBTransposed.
  __device__ __forceinline__ ptx::Fragment LoadB(int row_step, int column_step) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto value = [&](int row, int column) -> uint32_t {
      const int at =
          (16 * row_step + row) * kRowValues + 16 * column_step + column + Shift(row % 8);
      return SharedTile<T, kColumns>::template At<uint16_t>(base + at * sizeof(T));
    };
    ptx::Fragment b;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int row = part % 2 * 8 + lane % 4 * 2, column = part / 2 * 8 + lane / 4;
      b.part[part] = value(row, column) | value(row + 1, column) << 16;
    }
    return b;
  }

 private:
  __device__ __forceinline__ int Shift(unsigned row) const {
    return static_cast<unsigned>(reinterpret_cast<uintptr_t>(corner) / sizeof(T) + row * stride) %
           kPacketValues;
  }
};

}  // namespace infiniops::cuda::gemm
