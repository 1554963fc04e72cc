// Merges the partial results of the tiles that the planner split.
#pragma once

#include "providers/cuda/attention/hopper/task.cuh"
#include "providers/cuda/attention/partial.cuh"

namespace infiniops::cuda::attention::hopper {

// The parameters of MergeKernel.
template <class T>
struct MergeParams {
  AttentionOutputs<T> outputs;
  Workspace workspace;
  int head_size;
};

constexpr int kMergeWarps = 16;

// A warp takes one row at a time, and a lane four channels.
template <class T>
__global__ void __launch_bounds__(kMergeWarps* kWarpSize)
    MergeKernel(const __grid_constant__ MergeParams<T> params) {
  const Workspace& workspace = params.workspace;
  BeginKernel();
  const unsigned heads = workspace.header->split_tiles * workspace.kv_heads;
  for (unsigned unit = WarpIndex() * gridDim.x + blockIdx.x; unit < heads * workspace.partial_rows;
       unit += gridDim.x * kMergeWarps) {
    const int row = unit / heads, kv_head = unit % workspace.kv_heads;
    const Task task = workspace.split_tiles[unit % heads / workspace.kv_heads];
    if (row >= task.rows) continue;
    for (int channel = threadIdx.x % kWarpSize * 4; channel < params.head_size;
         channel += 4 * kWarpSize) {
      MergeSplits</*in flight=*/8, /*most lanes=*/1>(task.splits, 1, [&](int split) {
        const int source = workspace.PartialRow(task.partial + split, kv_head, row);
        return PartialPlace{workspace.outputs + source * params.head_size + channel,
                            workspace.lses + source};
      }).Store(params.outputs.At(task.sequence, kv_head, task.first_row + row, channel));
    }
  }
}

}  // namespace infiniops::cuda::attention::hopper
