// A one-block kernel that makes the list of tasks from the real lengths. It splits the keys of any
// tile that would finish long after the others. It sorts the tasks longest first, within sections:
// groups of sequences and KV heads whose K and V fit the L2.
#pragma once

#include "providers/cuda/attention/hopper/sources.cuh"
#include "providers/cuda/attention/hopper/task.cuh"

namespace infiniops::cuda::attention::hopper {

// The parameters of PlannerKernel that both operators have.
struct PlannerParams {
  Workspace workspace;
  LayerIndex layer;
  AttentionMask mask;
  Divisor group, step_keys;
  int tile_rows, tiles;
  int partials, max_splits;  // Of all tiles, and of one.
  int blocks;                // Of the kernel that takes the tasks.
  float cached_steps;        // How many steps' K and V the L2 holds.
  EarlyReads early;
};

// The sort is a counting sort, with one thread for each bin. A bin is a section of the batch and a
// class of lengths.
constexpr int kSections = 16, kLengthClasses = 32, kPlannerThreads = kSections * kLengthClasses;
constexpr int kPlannerWarps = kPlannerThreads / kWarpSize;

// Statistics of the lengths of one KV head's tiles.
struct TileStats {
  float steps = 0;
  float fourth_powers = 0;   // Divided by longest^4, it counts the tiles about that long.
  float distinct_steps = 0;  // Of each sequence's last tile: what there is to read.
  int longest = 0;

  __device__ __forceinline__ TileStats OfWarp() const {
    return {WarpSum(steps), WarpSum(fourth_powers), WarpSum(distinct_steps),
            __reduce_max_sync(kFullWarp, longest)};
  }
};

__device__ __forceinline__ float FourthPower(float x) { return x * x * (x * x); }

// The choice of split length and of sections, from the statistics. Every warp computes the same.
struct SplitStrategy {
  int split_steps;  // The most that a task has.
  int section_heads, sections;

  __device__ __forceinline__ SplitStrategy(const PlannerParams& params, const TileStats& stats) {
    const int kv_heads = params.workspace.kv_heads;
    const float fair = __fdividef(stats.steps * kv_heads, params.blocks);
    split_steps = params.partials ? ChooseSplitSteps(params, stats, fair) : stats.longest;
    // Each section starts again with its longest tasks, so it needs enough others to hide them.
    const float wanted = fminf(__fdividef(stats.distinct_steps * kv_heads, params.cached_steps),
                               __fdividef(fair, 2.0f * split_steps));
    section_heads = kv_heads;
    if (wanted > 1) {
      section_heads = max(1, static_cast<int>(__fdividef(kv_heads, wanted)));
      while (kv_heads % section_heads) --section_heads;
    }
    sections = min(max(__float2int_ru(__fdividef(wanted * section_heads, kv_heads)), 1), kSections);
  }

 private:
  // Estimates the time, in steps, for each number of splits of the longest tile.
  static __device__ __forceinline__ int ChooseSplitSteps(const PlannerParams& params,
                                                         const TileStats& stats, float fair) {
    constexpr int kStepsToStart = 2, kStepsToMerge = 2, kSplitsBits = 8;
    // With splits of n steps, a tile of s > n steps has fewer than 2s / n splits. So this minimum
    // length makes all splits fit the workspace. The extra 0.01 covers rounding in the statistics.
    const float least = fmaxf(2.01f * __fdividef(stats.steps, params.partials),
                              params.step_keys.Quotient(TaskBounds::kMinSplitKeys));
    if ((stats.longest + 1) / 2 < least) return stats.longest;
    const float long_tiles = rintf(__fdividef(stats.fourth_powers, FourthPower(stats.longest)));
    unsigned best = UINT_MAX;  // A time's leading bits, then its number of splits.
    for (int splits = 1 + threadIdx.x % kWarpSize; splits <= params.max_splits;
         splits += kWarpSize) {
      const int steps = CeilDiv(stats.longest, splits);
      if (splits > 1 && steps < least) break;
      const float rounds =
          ceilf(__fdividef(long_tiles * splits * params.workspace.kv_heads - 0.5f, params.blocks));
      const float time = fmaxf(fair + steps / 8.0f, rounds * (steps + kStepsToStart)) +
                         (splits > 1) * kStepsToMerge;
      best = min(best, __float_as_uint(time) >> kSplitsBits << kSplitsBits | splits);
    }
    return CeilDiv(stats.longest, __reduce_min_sync(kFullWarp, best) % (1 << kSplitsBits));
  }
};

// A tile before it is split.
struct PlannedTile {
  Task task;       // With all its keys. It has no steps if the tile has no rows.
  int first_tile;  // Of its sequence.
  bool is_last;
};

__device__ __forceinline__ PlannedTile PlanTile(const PlannerParams& params, int tile,
                                                const TileOwner& owner, bool has_layer) {
  const int64_t rows_left =
      int64_t{owner.queries} * params.group.value - int64_t{owner.tile} * params.tile_rows;
  if (rows_left <= 0) return {};
  const int row = owner.tile * params.tile_rows, rows = min(rows_left, int64_t{params.tile_rows});
  const bool poisoned =
      owner.kind == SequenceKind::kBad || (owner.kind == SequenceKind::kNormal && !has_layer);
  const int keys = poisoned ? 0 : owner.keys;
  const int position = AttentionMask::Position(0, owner.queries, keys);
  const int first_key = params.mask.FirstKey(position + params.group.Quotient(row)) & -kSegmentKeys;
  const int end_key = params.mask.EndKey(position + params.group.Quotient(row + rows - 1), keys);
  // A tile that sees no key takes one step all the same, so that it is no special case.
  const int steps = params.step_keys.Quotient(max(end_key - first_key - 1, 0)) + 1;
  return {{owner.sequence, owner.first_query * params.group.value + row, rows,
           position - owner.first_query, first_key, steps, params.mask.FirstKey(position), keys,
           owner.first_slot, /*partial=*/0, /*splits=*/1, poisoned},
          tile - owner.tile,
          rows_left <= params.tile_rows};
}

// All the parameters of PlannerKernel.
template <class Source>
struct SourcedPlannerParams : PlannerParams {
  Source source;
};

// Atomics hand out the places within a bin, and in the workspace. No result depends on those.
template <class Source>
__global__ void __launch_bounds__(kPlannerThreads)
    PlannerKernel(const __grid_constant__ SourcedPlannerParams<Source> params) {
  __shared__ int bins[kPlannerThreads], tails[kPlannerWarps], section_sizes[kSections];
  __shared__ int partials, split_tiles;
  __shared__ TileStats warp_stats[kPlannerWarps];
  params.early.Begin();
  const int warp = WarpIndex(), lane = threadIdx.x % kWarpSize;
  const bool has_layer = params.layer.Read() != LayerIndex::kBad;

  int tail = params.source.sequences.batch;
  for (int sequence = threadIdx.x; sequence < tail; sequence += kPlannerThreads) {
    if (params.source.HasInvalidBounds(sequence)) tail = sequence;
  }
  tail = __reduce_min_sync(kFullWarp, tail);
  if (lane == 0) tails[warp] = tail;
  bins[threadIdx.x] = 0;
  if (threadIdx.x == 0) partials = split_tiles = 0;
  __syncthreads();
  tail = __reduce_min_sync(kFullWarp, tails[lane % kPlannerWarps]);

  const auto plan = [&](int tile) {
    return tile < params.tiles ? PlanTile(params, tile, params.source.Find(tile, tail), has_layer)
                               : PlannedTile{};
  };
  const PlannedTile first = plan(threadIdx.x);  // In most calls, this thread's only one.
  const auto for_each_tile = [&](auto visit) {
    PlannedTile planned = first;
    for (int tile = threadIdx.x;;) {
      if (planned.task.steps > 0) visit(planned);
      if (params.tiles - tile <= kPlannerThreads) break;
      planned = plan(tile += kPlannerThreads);
    }
  };

  TileStats stats;
  for_each_tile([&](const PlannedTile& planned) {
    stats.steps += planned.task.steps;
    stats.fourth_powers += FourthPower(planned.task.steps);
    stats.distinct_steps += planned.is_last * planned.task.steps;
    stats.longest = max(stats.longest, planned.task.steps);
  });
  stats = stats.OfWarp();
  if (lane == 0) warp_stats[warp] = stats;
  __syncthreads();
  const SplitStrategy strategy(params,
                               (lane < kPlannerWarps ? warp_stats[lane] : TileStats{}).OfWarp());

  const auto splits_of = [&](const Task& task) {
    return task.steps <= strategy.split_steps ? 1 : CeilDiv(task.steps, strategy.split_steps);
  };
  const auto bin_of = [&](const PlannedTile& planned, int splits) {
    const int section = __fdividef(planned.first_tile, params.tiles) * strategy.sections;
    const int length =
        __fdividef(planned.task.steps, 1.0f * splits * strategy.split_steps) * kLengthClasses;
    return min(section, kSections - 1) * kLengthClasses + max(kLengthClasses - 1 - length, 0);
  };
  for_each_tile([&](const PlannedTile& planned) {
    const int splits = splits_of(planned.task);
    atomicAdd(&bins[bin_of(planned, splits)], splits);
  });
  __syncthreads();

  // A warp has a section's bins. A prefix sum gives each bin's offset within the section.
  static_assert(kLengthClasses == kWarpSize);
  const int own = bins[threadIdx.x], through = WarpPrefixSum(own);
  bins[threadIdx.x] = through - own;
  if (lane == kWarpSize - 1) section_sizes[warp] = through;
  __syncthreads();
  ptx::WaitForPreviousKernel();

  for_each_tile([&](const PlannedTile& planned) {
    Task task = planned.task;
    task.splits = splits_of(task);
    const int bin = bin_of(planned, task.splits);
    int place = atomicAdd(&bins[bin], task.splits);
#pragma unroll 1
    for (int section = 0; section < bin / kLengthClasses; ++section)
      place += section_sizes[section];
    if (task.splits == 1) {
      params.workspace.tasks[place] = task;
      return;
    }
    task.partial = atomicAdd(&partials, task.splits);
    params.workspace.split_tiles[atomicAdd(&split_tiles, 1)] = task;
    const int shorter = task.steps / task.splits, longer_ones = task.steps % task.splits;
#pragma unroll 1
    for (int split = 0; split < task.splits; ++split, ++task.partial) {
      task.steps = shorter + (split < longer_ones);
      params.workspace.tasks[place + split] = task;
      task.first_key += task.steps * params.step_keys.value;
    }
  });
  const int tasks = __reduce_add_sync(kFullWarp, lane < kSections ? section_sizes[lane] : 0);
  __syncthreads();
  if (threadIdx.x == 0) {
    *params.workspace.header = {params.blocks, tasks, strategy.section_heads, split_tiles};
  }
}

}  // namespace infiniops::cuda::attention::hopper
