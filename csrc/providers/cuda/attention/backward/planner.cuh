// One block that reads the lengths, chooses how far to split each sequence's key tiles, and queues
// the sequences with the longest items first.
#pragma once

#include "providers/cuda/attention/backward/plan.cuh"

namespace infiniops::cuda::attention::backward {

constexpr int kPlannerWarps = 8, kPlannerThreads = kPlannerWarps * kWarpSize;

struct PlannerParams {
  Plan plan;
  PackedSequences sequences;
  int blocks;  // That will take the items.
};

// A sequence's items before they are split.
struct SequenceWork {
  SeenRows rows;
  int items, steps;  // `steps` are about those of the longest.

  static __device__ __forceinline__ SequenceWork Of(const PlannerParams& params, int sequence,
                                                    int tail) {
    const Plan& plan = params.plan;
    const SeenRows rows = SeenRows::Of(params.sequences.Get(sequence, tail), plan.scoring.mask);
    if (rows.keys == 0 || plan.group.value == 0) return {};
    const int tiles = plan.KeyTiles(rows);
    const auto pair = [&](int tile) {
      return plan.QueryTiles(rows, tile).size() + plan.QueryTiles(rows, tiles - 1 - tile).size();
    };
    return {rows, plan.ItemsOfSplit(tiles), max(pair(0), pair(tiles / 2)) * plan.group.value};
  }

  __device__ __forceinline__ int Splits(int most_steps) const { return CeilDiv(steps, most_steps); }
};

// How long the call would take, in steps, if no item had more than `most_steps`. A whole warp calls
// it. The longest items run in waves, and the others are taken to fill the gaps.
__device__ __forceinline__ float EstimateTime(const PlannerParams& params, int tail,
                                              int most_steps) {
  constexpr float kItemSteps = 3, kSplitItemSteps = 6;  // To start and end an item.
  constexpr float kSumsSteps = 12;  // To clear and round the sums of an item's two tiles.
  float total = 0, sums = 0, long_items = 0, long_total = 0;
  for (int sequence = threadIdx.x % kWarpSize; sequence < tail; sequence += kWarpSize) {
    const SequenceWork work = SequenceWork::Of(params, sequence, tail);
    if (work.items == 0) continue;
    const int splits = work.Splits(most_steps), steps = CeilDiv(work.steps, splits);
    const float items = work.items * splits;
    const float time = items * (steps + (splits > 1 ? kSplitItemSteps : kItemSteps));
    total += time;
    if (splits > 1) sums += work.items * kSumsSteps;
    if (steps > most_steps / 2) long_items += items, long_total += time;
  }
  long_items = WarpSum(long_items);
  const float waves = ceilf(long_items / params.blocks);
  return fmaxf(WarpSum(total) / params.blocks, waves * WarpSum(long_total) / fmaxf(long_items, 1)) +
         WarpSum(sums) / params.blocks;
}

static __global__ void __launch_bounds__(kPlannerThreads)
    BackwardPlannerKernel(const __grid_constant__ PlannerParams params) {
  constexpr int kLeastSteps = 8;
  using Count = unsigned long long;
  __shared__ int tail, longest;
  __shared__ Count all_steps;
  __shared__ float estimates[kPlannerWarps];
  __shared__ Count classes[kWarpSize];  // By the length of an item: entries << 32 | items.
  const Plan& plan = params.plan;
  const int lane = threadIdx.x % kWarpSize, warp = WarpIndex();
  if (threadIdx.x == 0) tail = params.sequences.batch, longest = 1, all_steps = 0;
  if (warp == 0) classes[lane] = 0;
  BeginKernel();
  __syncthreads();
  for (int sequence = threadIdx.x; sequence < params.sequences.batch; sequence += blockDim.x) {
    if (!params.sequences.HasValidBounds(sequence)) atomicMin(&tail, sequence);
  }
  const auto for_each_sequence = [&](auto visit) {
    __syncthreads();
    for (int sequence = threadIdx.x; sequence < tail; sequence += blockDim.x) {
      const SequenceWork work = SequenceWork::Of(params, sequence, tail);
      if (work.items > 0) visit(sequence, work);
    }
    __syncthreads();
  };
  for_each_sequence([&](int, const SequenceWork& work) {
    atomicMax(&longest, work.steps);
    atomicAdd(&all_steps, Count{1} * work.items * work.steps);
  });

  // Each warp tries one more split of the longest item, from about a block's share of all steps.
  const int least_splits = fmaxf(1, 1.0f * longest * params.blocks / (all_steps + 1));
  const auto limit_of = [&](int candidate) {
    return max(CeilDiv(longest, least_splits + candidate), kLeastSteps);
  };
  const float estimate = EstimateTime(params, tail, limit_of(warp));
  if (lane == 0) estimates[warp] = estimate;
  __syncthreads();
  int best = 0;
  for (int other = 1; other < kPlannerWarps; ++other) {
    if (estimates[other] < estimates[best]) best = other;
  }
  const int most_steps = limit_of(best);

  // A counting sort: the first pass sizes the classes, and the second hands out their places.
  const auto join_class = [&](const SequenceWork& work) {
    const int splits = work.Splits(most_steps);
    const int length = (kWarpSize - 1.0f) * CeilDiv(work.steps, splits) / most_steps;
    return atomicAdd(&classes[kWarpSize - 1 - length], Count{1} << 32 | work.items * splits);
  };
  for_each_sequence([&](int, const SequenceWork& work) { join_class(work); });
  if (warp == 0) {
    const Count end = WarpPrefixSum(classes[lane]);
    classes[lane] = end - classes[lane];
    if (lane == kWarpSize - 1) {
      *plan.header = {0, static_cast<int>(end), static_cast<int>(end >> 32), tail};
    }
  }
  for_each_sequence([&](int sequence, const SequenceWork& work) {
    const Count place = join_class(work);
    const int splits = work.Splits(most_steps), first = static_cast<int>(place);
    plan.entries[place >> 32] = {work.rows, sequence, splits, first, first + work.items * splits};
    plan.splits[sequence] = splits;
  });
}

}  // namespace infiniops::cuda::attention::backward
