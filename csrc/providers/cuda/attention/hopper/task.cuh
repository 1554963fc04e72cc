// What the planner leaves in the workspace for the other two kernels.
#pragma once

#include "providers/cuda/launch.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda::attention::hopper {

// Keys are copied, and a task's first key is aligned, in segments of this many.
constexpr int kSegmentKeys = 16;

// A tile of query rows and a range of its keys, for any KV head.
struct alignas(16) Task {
  int sequence;
  int first_row, rows;  // As QueryRows counts them.
  int position;         // Adding a row's token index gives its position.
  int first_key;
  int steps;  // 0 ends a block's work.
  // The sequence's keys that may be read. Junk lies on both sides.
  int first_readable, keys;
  int first_slot;  // If there is no block table.
  int partial;     // Where the result goes if the tile is split,
  int splits;      // and into how many tasks. 1 if it is not.
  int poisoned;    // Whether the result is NaN.
};
static_assert(sizeof(Task) == TaskBounds::kTaskBytes);

// The counts that the planner leaves, and the scheduler's atomic counter.
struct alignas(16) WorkspaceHeader {
  int next_item;      // The first that no block has taken.
  int tasks;          // Each is a work item for every KV head.
  int section_heads;  // KV heads that run side by side.
  int split_tiles;
};
static_assert(sizeof(WorkspaceHeader) == TaskBounds::kHeaderBytes);

// The parts of the workspace of Hopper's attention.
struct Workspace {
  WorkspaceHeader* header;
  Task* tasks;        // In the order in which blocks take them.
  Task* split_tiles;  // The first task of each.
  float* outputs;     // [partials, kv_heads, partial_rows, head_size]
  float* lses;        // [partials, kv_heads, partial_rows]
  int kv_heads, partial_rows;

  static Workspace Of(const Tensor& bytes, const TaskBounds& bounds) {
    WorkspaceHeader* const header = bytes.as<WorkspaceHeader>();
    Task* const tasks = reinterpret_cast<Task*>(header + 1);
    Task* const split_tiles = tasks + bounds.tiles + bounds.partials;
    float* const outputs = reinterpret_cast<float*>(split_tiles + bounds.partials);
    return {header,
            tasks,
            split_tiles,
            outputs,
            outputs + bounds.PartialRows() * bounds.head_size,
            static_cast<int>(bounds.kv_heads),
            bounds.partial_rows};
  }

  __device__ __forceinline__ int PartialRow(int partial, int kv_head, int row) const {
    return (partial * kv_heads + kv_head) * partial_rows + row;
  }
};

}  // namespace infiniops::cuda::attention::hopper
