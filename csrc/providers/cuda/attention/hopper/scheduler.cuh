// The warp that takes a block's next turn, and loads its queries.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"
#include "providers/cuda/ptx/dependent_launch.cuh"

namespace infiniops::cuda::attention::hopper {

// Starts the copies. Rows past the tile's last become zeros.
template <class T, class Shape>
__device__ __forceinline__ void LoadQueries(const Params<T>& params, const Turn& turn,
                                            uint32_t buffer) {
  using Panel = SharedTile<T, kPanelChannels>;
  const int rows = turn.rows;
  const int head_size = params.head_size;
#pragma unroll 1
  for (int first = 0; first < Shape::kRows; first += kWarpSize) {
    const T* const lane_row =
        params.q.At(turn.sequence, turn.kv_head, turn.first_row + first + threadIdx.x % kWarpSize);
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
__device__ __forceinline__ void Schedule(const Params<T>& params) {
  using Shared = SharedMemory<Shape>;
  const int lane = threadIdx.x % kWarpSize;
  const Workspace& workspace = params.workspace;
  const int layer = params.layer.Read();
  ptx::WaitForPreviousKernel();
  const unsigned tasks = workspace.header->tasks, section_heads = workspace.header->section_heads;

  for (unsigned index = 0;; ++index) {
    // As late as the loaders allow, so that the block that is free first gets the next task.
    Shared::Turns().WaitUntilEmpty(index);
    unsigned number = blockIdx.x;
    if (index > 0 && lane == 0) number = atomicAdd(&workspace.header->next_turn, 1);
    number = Uniform(number);
    const bool ends = number >= tasks * workspace.kv_heads;
    const unsigned round = number / section_heads;

    Turn& turn = Shared::TurnAt(index);
    if (lane < sizeof(Task) / sizeof(int)) {
      reinterpret_cast<int*>(&turn)[lane] =
          ends ? 0 : reinterpret_cast<const int*>(workspace.tasks + round % tasks)[lane];
    }
    if (lane == 0) {
      turn.kv_head = round / tasks * section_heads + number % section_heads;
      turn.layer = layer;
    }
    __syncwarp();
    Shared::Turns().Filled(index).Arrive();  // Each lane, for the word that it wrote.

    Shared::Queries().WaitUntilEmpty(index);
    if (!ends) LoadQueries<T, Shape>(params, turn, Shared::Queries().Buffer(index));
    Shared::Queries().Filled(index).ExpectCopies();
    ArriveAsWarp(Shared::Queries().Filled(index));
    if (ends) return;
  }
}

}  // namespace infiniops::cuda::attention::hopper
