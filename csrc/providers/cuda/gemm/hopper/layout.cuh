// How Hopper's gemm divides a product among blocks, and lays out their shared memory. kernel.cuh
// explains the terms.
#pragma once

#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/ptx/async_copy.cuh"
#include "providers/cuda/ptx/barrier.cuh"

namespace infiniops::cuda::gemm::hopper {

constexpr int kPanelK = 64, kPanelRowBytes = 128, kTileColumns = 64;
constexpr int kTileBytes = kTileColumns * kPanelRowBytes;
constexpr int kPanelPackets = kPanelK / kPacketK;
constexpr int kConsumerWarps = 4, kConsumers = kConsumerWarps * kWarpSize;
constexpr int kThreads = kConsumers + kWarpSize;
constexpr int kMaxSplits = 8;  // The largest cluster that every Hopper GPU takes.
constexpr int kMaxStages = 16;

// The percentage of the GPU's block slots to fill when a cluster has more than two blocks. Such
// clusters cannot use every SM of a GPC, and one block too many would take a wave of its own.
constexpr int kUsablePercent = 84;
// Shared memory that is left free on each SM, so that a small kernel between two gemms can start
// beside the first.
constexpr int kLeftBytes = 6144;

// The most splits that keep the grid within one wave.
inline int SplitsToFill(int blocks_per_sm, int clusters, int panels, const Device& device) {
  const int room = blocks_per_sm * device.sm_count;
  const int splits =
      std::max(std::clamp(room / clusters, 1, 2), room * kUsablePercent / 100 / clusters);
  return std::min({splits, kMaxSplits, panels});
}

inline int BlockBytes(int blocks_per_sm, const Device& device) {
  return (device.shared_bytes_per_sm - kLeftBytes) / blocks_per_sm - kReservedSharedBytes;
}

// The compile-time shape of a block. With a folded activation, the second tile holds the `up`
// columns that match the first tile's gates. Otherwise it holds the next 64 columns. `kKMajor` says
// that the weights are [width, K].
template <int kRowsValue, int kTilesValue, bool kKMajorValue>
struct GemmShape {
  static constexpr int kRows = kRowsValue, kTiles = kTilesValue;
  static constexpr bool kKMajor = kKMajorValue;
  using Sums = float[kTiles][kRows / 8][4];
};

// The floats of one row of a block's sums. The padding spreads rows over the banks.
INFINIOPS_HOST_DEVICE constexpr int SumsRowFloats(int tiles) { return tiles * kTileColumns + 4; }

// The run-time shape of a block, and the offsets within its shared memory.
struct Layout {
  int block_columns;  // Of the result.
  int tile_step;      // In the weights' columns.
  int panels;
  Divisor splits;

  // The ring comes first, and later holds the sums. Then the norm's part, and the SharedState.
  int stage_panels, stages, panel_bytes;
  int norm_at, state_at;
  // What TMA writes of a panel. It leaves out the rows and columns whose sums are dropped, since
  // filling them with zeros takes it longer.
  int loaded_bytes;
};

// The ring's mbarriers, and the partial sums of a folded norm.
struct SharedState {
  uint64_t full[kMaxStages], empty[kMaxStages];
  float warp_squares[kConsumerWarps];
};

__device__ __forceinline__ void SyncConsumers() { ptx::WaitAtNamedBarrier(1, kConsumers); }

// The columns and the range of K that one block computes.
struct BlockWork {
  int split, first_column, first_panel, panels;

  __device__ __forceinline__ BlockWork(const Layout& layout) {
    split = layout.splits.Remainder(blockIdx.x);
    first_column = layout.splits.Quotient(blockIdx.x) * layout.block_columns;
    first_panel = layout.splits.Quotient(split * layout.panels);
    panels = layout.splits.Quotient((split + 1) * layout.panels) - first_panel;
  }
};

// A position in the ring: a stage and its phase.
struct Stage {
  const Layout& layout;
  int index = 0, phase = 0;

  static __device__ __forceinline__ SharedState& StateOf(const Layout& layout) {
    return *reinterpret_cast<SharedState*>(ptx::SwizzledShared() + layout.state_at);
  }

  __device__ __forceinline__ ptx::Barrier Full() const {
    return {ptx::SharedAddress(&StateOf(layout).full[index])};
  }
  __device__ __forceinline__ ptx::Barrier Empty() const {
    return {ptx::SharedAddress(&StateOf(layout).empty[index])};
  }

  __device__ __forceinline__ int Offset() const {
    return index * layout.stage_panels * layout.panel_bytes;
  }
  __device__ __forceinline__ uint32_t Address() const {
    return ptx::SharedAddress(ptx::SwizzledShared()) + Offset();
  }

  // A panel has its tiles of weights, then its activations.
  __device__ __forceinline__ uint32_t Panel(int panel) const {
    return Address() + panel * layout.panel_bytes;
  }

  __device__ __forceinline__ void Advance() {
    if (++index == layout.stages) index = 0, phase ^= 1;
  }
};

}  // namespace infiniops::cuda::gemm::hopper
