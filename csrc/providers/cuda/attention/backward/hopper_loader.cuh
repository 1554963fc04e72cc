// The warp of Hopper's backward kernel that takes items from the queue, and loads their operands.
#pragma once

#include "providers/cuda/attention/backward/hopper_block.cuh"
#include "providers/cuda/tensor_map.cuh"

namespace infiniops::cuda::attention::backward {

// Describes packed rows so that a box can end at any row, with zeros after it: another sequence's
// NaN must not meet a weight of 0. The rows are the sum of two axes. One is as long as a box, and a
// box that starts late on it runs off its end. The other says where the rows end.
template <class T>
TmaTensor CutOffRows(const SlotArray<const T>& array, int rows, int heads, int head_size,
                     int box_rows) {
  const int64_t row_bytes = array.slot_stride * sizeof(T);
  return {reinterpret_cast<void*>(reinterpret_cast<intptr_t>(array.data) - box_rows * row_bytes),
          {head_size, heads, box_rows, int64_t{rows} + 1},
          {0, array.head_stride * int64_t{sizeof(T)}, row_bytes, row_bytes},
          {kPanelChannels, 1, box_rows, 1},
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B};
}

template <class T, class Shape>
class HopperLoader {
 public:
  __device__ __forceinline__ explicit HopperLoader(const HopperParams<T>& params)
      : params_(params), plan_(params.call.plan) {}

  __device__ __forceinline__ void Run() {
    for (int entry = 0;;) {
      const int item = Uniform(Lane() == 0 ? atomicAdd(&plan_.header->next_item, 1) : 0);
      if (item >= plan_.header->items) break;
      entry = plan_.FindEntry(item, entry);
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        const KeyTile tile = plan_.TileOf(plan_.entries[entry], item, side);
#pragma unroll 1
        for (int index = 0; index < tile.steps; ++index) {
          // The first queries can load while the consumers still have the last tile's keys.
          LoadQueries(plan_.StepOf(tile, index));
          if (index == 0) LoadKeys(tile);
        }
      }
    }
    Shared::Keys().WaitUntilEmpty(tiles_);
    if (!ptx::ElectOne()) return;
    Shared::TileAt(tiles_).steps = 0;
    Shared::Keys().Full(tiles_).Arrive();
  }

 private:
  using Shared = HopperShared<Shape>;

  static __device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

  // Calls back for each panel of two tensors.
  template <int kBoxRows, class Copy>
  static __device__ __forceinline__ void ForEachBox(const CUtensorMap (&maps)[2], int head,
                                                    int first_row, int rows, Copy copy) {
#pragma unroll
    for (int box = 0; box < 2 * Shape::kPanels; ++box) {
      copy(box * kBoxRows * kPanelRowBytes, maps[box / Shape::kPanels],
           int4{box % Shape::kPanels * kPanelChannels, head, kBoxRows - rows, first_row + rows});
    }
  }

  template <int kBoxRows, class Ring>
  static __device__ __forceinline__ void Load(Ring ring, unsigned use, const CUtensorMap (&maps)[2],
                                              int head, int first_row, int rows) {
    ring.Full(use).ArriveExpecting(2 * Shape::kPanels * kBoxRows * kPanelRowBytes);
    ForEachBox<kBoxRows>(maps, head, first_row, rows,
                         [&](int offset, const CUtensorMap& map, int4 corner) {
                           ptx::TmaLoad(ring.Buffer(use) + offset, map, corner, ring.Full(use));
                         });
  }

  __device__ __forceinline__ void LoadKeys(const KeyTile& tile) {
    if (ptx::ElectOne()) {
      ForEachBox<Shape::kKeys>(
          params_.keys, tile.kv_head, tile.FirstKeyRow(), tile.keys,
          [](int, const CUtensorMap& map, int4 corner) { ptx::TmaPrefetch(map, corner); });
    }
    Shared::Keys().WaitUntilEmpty(tiles_);
    if (ptx::ElectOne()) {
      Shared::TileAt(tiles_) = tile;
      Load<Shape::kKeys>(Shared::Keys(), tiles_, params_.keys, tile.kv_head, tile.FirstKeyRow(),
                         tile.keys);
    }
    ++tiles_;
  }

  __device__ __forceinline__ void LoadQueries(const Step& step) {
    const Call<T>& call = params_.call;
    const int64_t first = int64_t{step.head} * call.dq.sums.rows + step.first_row;
    Shared::Queries().WaitUntilEmpty(steps_);
#pragma unroll
    for (int i = 0; i < Shape::kRows; i += kWarpSize) {
      const int row = i + Lane();
      ptx::CopyWordAsync(ptx::SharedAddress(Shared::Lses(steps_) + row), call.lses + first + row,
                         row < step.rows);
      ptx::CopyWordAsync(ptx::SharedAddress(Shared::Deltas(steps_) + row),
                         call.deltas + first + row, row < step.rows);
    }
    Shared::Queries().Full(steps_).ExpectCopies();
    __syncwarp();
    if (ptx::ElectOne()) {
      Shared::StepAt(steps_) = step;
      Load<Shape::kRows>(Shared::Queries(), steps_, params_.queries, step.head, step.first_row,
                         step.rows);
    }
    ++steps_;
  }

  const HopperParams<T>& params_;
  const Plan& plan_;
  unsigned tiles_ = 0, steps_ = 0;
};

}  // namespace infiniops::cuda::attention::backward
