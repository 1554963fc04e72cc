// Rows of channels in shared memory, and how a warp fills and reads them.
#pragma once

#include "providers/cuda/float8.cuh"
#include "providers/cuda/ptx/async_copy.cuh"
#include "providers/cuda/ptx/mma.cuh"

namespace infiniops::cuda {

// The channels of Q and of the output that a lane holds: one pair in each block of 8.
//
// With 16-bit keys, that is mma's own layout. From an fp8 row, ldmatrix gives a lane four adjacent
// channels of each 16. It is cheaper to use that order for Q and the output than to shuffle the
// keys.
template <class Cache>
struct ChannelOrder {
  static __device__ __forceinline__ int OfLane() {
    return threadIdx.x % 4 * (kIsFloat8<Cache> ? 4 : 2);
  }
  static __device__ __forceinline__ constexpr int OfBlock(int block) {
    return kIsFloat8<Cache> ? 16 * (block / 2) + 2 * (block % 2) : 8 * block;
  }
  static __device__ __forceinline__ int Of(int block) { return OfBlock(block) + OfLane(); }
};

// A swizzled tile in shared memory. Rows of `kDim` channels, in chunks of 16 bytes. The chunks of a
// row are permuted by its number, so that the eight rows that ldmatrix reads together lie in
// different banks.
template <class Element, int kDim>
struct SharedTile {
  static constexpr int kRowBytes = kDim * sizeof(Element), kRowChunks = kRowBytes / kPacketBytes;
  static constexpr int kChunkChannels = kPacketBytes / sizeof(Element);
  static constexpr int kPermuted = kRowChunks < 8 ? kRowChunks : 8;  // Chunks that trade places.
  static constexpr int kFillRows = kWarpSize / kPermuted;
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0);

  uint32_t base;  // A multiple of 128.

  // `rows` is a multiple of 8, which keeps the pattern.
  __device__ __forceinline__ SharedTile Skip(int rows) const { return {base + rows * kRowBytes}; }

  // Chunk `lane_chunk + chunk` of row `lane_row + row`. The lane's part is computed once, and the
  // rest folds into the instruction: `row` and `chunk` are constants with no bit of the lane's.
  __device__ __forceinline__ uint32_t Address(int lane_row, int lane_chunk, int row,
                                              int chunk) const {
    const auto pattern = [](int number) { return number % 8 / (8 / kPermuted); };
    const uint32_t lane_part = base + lane_row * kRowBytes + 16 * (lane_chunk ^ pattern(lane_row));
    return (lane_part ^ 16 * ((chunk % 8) ^ pattern(row))) + row * kRowBytes + 128 * (chunk / 8);
  }

  template <class Unit>
  static __device__ __forceinline__ Unit& At(uint32_t address) {
    char* const shared = ptx::DynamicShared();
    return *reinterpret_cast<Unit*>(shared + (address - ptx::SharedAddress(shared)));
  }

  // Where a row has its channels from `first` on, up to the end of their chunk.
  __device__ __forceinline__ Element* Channels(int row, int first) const {
    const int chunk = first / kChunkChannels;
    return &At<Element>(Address(row, chunk % 8, 0, chunk / 8 * 8)) + first % kChunkChannels;
  }

  // This lane's pair of `block` in the eight rows from `row` on, for a tile of Q or the output.
  template <class Cache>
  __device__ __forceinline__ uint32_t& Pair(int row, int block) const {
    const int of_lane = ChannelOrder<Cache>::OfLane(),
              of_block = ChannelOrder<Cache>::OfBlock(block);
    return At<uint32_t>(Address(threadIdx.x % kWarpSize / 4, of_lane / 8, row, of_block / 8) +
                        2 * (of_lane % 8 + of_block % 8));
  }

  // The 16x16 block at (16 * row_step, 16 * channel_step), as an A operand for keys in `Cache`.
  template <class Cache>
  __device__ __forceinline__ ptx::Fragment LoadA(int row_step, int channel_step) const {
    if constexpr (kIsFloat8<Cache>) {
      const int row = 16 * row_step, block = 2 * channel_step;
      return {{Pair<Cache>(row, block), Pair<Cache>(row + 8, block), Pair<Cache>(row, block + 1),
               Pair<Cache>(row + 8, block + 1)}};
    } else {
      const int lane = threadIdx.x % kWarpSize;
      return ptx::LoadMatrices(Address(lane % 16, lane / 16, 16 * row_step, 2 * channel_step));
    }
  }

  // The same block as two B operands of `T`, summed over channels: rows 0 to 7, then 8 to 15.
  template <class T>
  __device__ __forceinline__ ptx::Fragment LoadB(int row_step, int channel_step) const {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kIsFloat8<Element>) {
      const uint2 bytes = ptx::LoadTwoMatrices(Address(lane % 16, 0, 16 * row_step, channel_step));
      const uint2 top = Widen<T, Element>(bytes.x), bottom = Widen<T, Element>(bytes.y);
      return {{top.x, top.y, bottom.x, bottom.y}};
    } else {
      return ptx::LoadMatrices(
          Address(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * row_step, 2 * channel_step));
    }
  }

  // The same block as two B operands of `T`, summed over rows: channels 0 to 7, then 8 to 15; or
  // from fp8, the even channels, then the odd ones.
  template <class T>
  __device__ __forceinline__ ptx::Fragment LoadBTransposed(int row_step, int channel_step) const {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kIsFloat8<Element>) {
      constexpr int kEvenBytesFirst = 0x3120;
      const uint2 bytes =
          ptx::LoadTwoMatricesTransposed(Address(lane % 16, 0, 16 * row_step, channel_step));
      const uint2 top = Widen<T, Element>(__byte_perm(bytes.x, 0, kEvenBytesFirst));
      const uint2 bottom = Widen<T, Element>(__byte_perm(bytes.y, 0, kEvenBytesFirst));
      return {{top.x, bottom.x, top.y, bottom.y}};
    } else {
      return ptx::LoadMatricesTransposed(
          Address(lane % 16, lane / 16, 16 * row_step, 2 * channel_step));
    }
  }

  // Which of the rows that Fill takes together this lane copies.
  static __device__ __forceinline__ int FilledRow() { return threadIdx.x % kWarpSize / kPermuted; }

  // What lane l of the warp knows, for the lanes that copy row l in Fill(row, ...).
  static __device__ __forceinline__ int OfFilledRow(int value, int row) {
    return __shfl_sync(kFullWarp, value, row + FilledRow());
  }

  template <class Pointee>
  static __device__ __forceinline__ Pointee* OfFilledRow(Pointee* pointer, int row) {
    return reinterpret_cast<Pointee*>(
        __shfl_sync(kFullWarp, reinterpret_cast<uintptr_t>(pointer), row + FilledRow()));
  }

  // Starts to copy `kFillRows` rows from `row` on. `source` is the lane's row. Rows that are not
  // `wanted`, and channels from `channels` on, become zeros. `kByHalves` is for sources that are
  // aligned to 8 bytes only. Unless the lane `writes`, its row stays as it is.
  template <bool kByHalves = false>
  __device__ __forceinline__ void Fill(int row, const Element* source, bool wanted, int channels,
                                       bool writes = true) const {
    const int lane_chunk = threadIdx.x % kPermuted;
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += kPermuted) {
      const int channel = (chunk + lane_chunk) * kChunkChannels;
      const uint32_t target = Address(FilledRow(), lane_chunk, row, chunk);
      if constexpr (kByHalves) {
        ptx::CopyHalfAsync(target, source + channel, wanted && channel < channels, writes);
        ptx::CopyHalfAsync(target + 8, source + channel + 8, wanted && channel + 8 < channels,
                           writes);
      } else {
        ptx::CopyAsync(target, source + channel, wanted && channel < channels, writes);
      }
    }
  }
};

}  // namespace infiniops::cuda
