// A block's warps, and its shared memory: a ring of panels, a staged tile, and their barriers.
#pragma once

#include "providers/cuda/gemm/many_rows/schedule.cuh"
#include "providers/cuda/ptx/async_copy.cuh"
#include "providers/cuda/ptx/barrier.cuh"

namespace infiniops::cuda::gemm::many_rows {

// The consumers come first, then the storers, then the producer.
constexpr int kConsumerWarps = 8, kConsumers = kConsumerWarps * kWarpSize;
constexpr int kStorerWarps = 3, kStorers = kStorerWarps * kWarpSize;
constexpr int kThreads = kConsumers + kStorers + kWarpSize;
constexpr int kMaxStages = 10;

// A consumer thread's part of a tile. The weights are wgmma's first operand, so `sums[j]` has
// rows 8j + 2 (lane % 4) and the next, first for column lane / 4 of its warp's 16, then 8 further.
// It has room for `8 * kEights` rows, and a tile may have fewer.
template <int kEights>
using Sums = float[kEights][4];

struct Barriers {
  uint64_t full[kMaxStages], empty[kMaxStages];
  uint64_t ready;   // The storers have prepared what the consumers need in order to end a segment.
  uint64_t staged;  // The consumers have ended it.
};

// The offsets within shared memory. A stage has two halves of weights, then the activations.
struct SharedLayout {
  int stages, stage_bytes;
  int loaded_bytes;  // Of a stage, which may have gaps.
  int staging_at, barriers_at;

  template <class Weights>
  static SharedLayout Of(int tile_rows, const Weights& weights, const Device& device) {
    const int activation_bytes = weights.slabs * tile_rows * kSlabRowBytes;
    const int stage_bytes = 2 * weights.half_bytes + activation_bytes;
    const int staging_bytes = tile_rows * kTileColumns * 2;
    const int room = device.shared_bytes_per_sm - kReservedSharedBytes - sizeof(Barriers);
    const int stages = std::min((room - staging_bytes) / stage_bytes, kMaxStages);
    return {stages, stage_bytes, 2 * weights.loaded_half_bytes + activation_bytes,
            stages * stage_bytes, stages * stage_bytes + staging_bytes};
  }

  int bytes() const { return barriers_at + sizeof(Barriers); }

  static __device__ __forceinline__ uint32_t Address(int offset) {
    return ptx::SharedAddress(ptx::SwizzledShared()) + offset;
  }
  __device__ __forceinline__ ptx::Barrier BarrierAt(int offset) const {
    return {Address(barriers_at + offset)};
  }
  __device__ __forceinline__ ptx::Barrier Ready() const {
    return BarrierAt(offsetof(Barriers, ready));
  }
  __device__ __forceinline__ ptx::Barrier Staged() const {
    return BarrierAt(offsetof(Barriers, staged));
  }
};

// A position in the ring: a stage and its phase.
struct Stage {
  const SharedLayout& layout;
  int index = 0, phase = 0;
  // Or the compiler would read the block's rank again for each address.
  uint32_t base = Uniform(SharedLayout::Address(0));

  __device__ __forceinline__ int Offset() const { return index * layout.stage_bytes; }
  __device__ __forceinline__ uint32_t Address() const { return base + Offset(); }
  __device__ __forceinline__ ptx::Barrier Full() const { return Own(offsetof(Barriers, full)); }
  __device__ __forceinline__ ptx::Barrier Empty() const { return Own(offsetof(Barriers, empty)); }

  __device__ __forceinline__ void Advance() {
    if (++index == layout.stages) index = 0, phase ^= 1;
  }

  __device__ __forceinline__ ptx::Barrier Own(int first) const {
    return {base + layout.barriers_at + first + index * ptx::Barrier::kBytes};
  }
};

}  // namespace infiniops::cuda::gemm::many_rows
