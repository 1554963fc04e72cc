// The tile scheduler: the producer warp that fetches a block's next work item from an atomic
// counter, and loads its queries.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"
#include "providers/cuda/ptx/dependent_launch.cuh"

namespace infiniops::cuda::attention::hopper {

// Starts the copies. Rows past the tile's last become zeros.
template <class T, class Shape>
__device__ __forceinline__ void LoadQueries(const AttentionParams<T>& params, const WorkItem& item,
                                            uint32_t buffer) {
  using Panel = SharedTile<T, kPanelChannels>;
  const int rows = item.rows;
  const int head_size = params.head_size;
#pragma unroll 1
  for (int first = 0; first < Shape::kRows; first += kWarpSize) {
    const T* const lane_row =
        params.q.At(item.sequence, item.kv_head, item.first_row + first + threadIdx.x % kWarpSize);
#pragma unroll
    for (int row = 0; row < kWarpSize; row += Panel::kFillRows) {
      const T* const source = Panel::OfFilledRow(lane_row, row);
#pragma unroll
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        Panel{buffer}
            .Skip(panel * Shape::kRows + first)
            .Fill(row, source + panel * kPanelChannels, first + row + Panel::FilledRow() < rows,
                  head_size - panel * kPanelChannels);
      }
    }
  }
}

template <class T, class Shape>
__device__ __forceinline__ void Schedule(const AttentionParams<T>& params) {
  using Shared = SharedMemory<Shape>;
  const int lane = threadIdx.x % kWarpSize;
  const Workspace& workspace = params.workspace;
  const int layer = params.layer.Read();
  ptx::WaitForPreviousKernel();
  const unsigned tasks = workspace.header->tasks, section_heads = workspace.header->section_heads;

  for (unsigned index = 0;; ++index) {
    // As late as the loaders allow, so that the block that is free first gets the next task.
    Shared::Items().WaitUntilEmpty(index);
    unsigned number = blockIdx.x;
    if (index > 0 && lane == 0) number = atomicAdd(&workspace.header->next_item, 1);
    number = Uniform(number);
    const bool ends = number >= tasks * workspace.kv_heads;
    const unsigned round = number / section_heads;

    WorkItem& item = Shared::ItemAt(index);
    if (lane < sizeof(Task) / sizeof(int)) {
      reinterpret_cast<int*>(&item)[lane] =
          ends ? 0 : reinterpret_cast<const int*>(workspace.tasks + round % tasks)[lane];
    }
    if (lane == 0) {
      item.kv_head = round / tasks * section_heads + number % section_heads;
      item.layer = layer;
    }
    __syncwarp();
    Shared::Items().Full(index).Arrive();  // Each lane, for the word that it wrote.

    Shared::Queries().WaitUntilEmpty(index);
    if (!ends) LoadQueries<T, Shape>(params, item, Shared::Queries().Buffer(index));
    const TreeMask& tree = params.scoring.tree;
    if (tree.queries && !ends &&
        item.first_key + item.steps * Shape::kKeys > tree.FirstKey(item.keys)) {
      Shared::TreeAt(index).Load(tree, item.sequence, lane, kWarpSize);
    }
    Shared::Queries().Full(index).ExpectCopies();
    ArriveAsWarp(Shared::Queries().Full(index));
    if (ends) return;
  }
}

}  // namespace infiniops::cuda::attention::hopper
