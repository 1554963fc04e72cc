// Joins attention results over disjoint sets of keys: those of a block's warps, and those of the
// blocks that shared a sequence. The order is fixed, so the bits are the same each time.
#pragma once

#include "providers/cuda/attention/operands.cuh"
#include "providers/cuda/attention/warp_attention.cuh"
#include "providers/cuda/plans.h"
#include "providers/cuda/ptx/dependent_launch.cuh"

namespace infiniops::cuda::attention {

// Four channels of one query row's normalised output, with its base-2 log-sum-exp.
struct Partial {
  float4 out = {0, 0, 0, 0};
  float lse = -INFINITY;

  template <class T>
  __device__ __forceinline__ void Store(const Outputs<T>& outputs, int sequence, int kv_head,
                                        int row, int channel) const {
    *reinterpret_cast<uint2*>(outputs.out.At(sequence, kv_head, row) + channel) = {
        PackPair<T>(out.x, out.y), PackPair<T>(out.z, out.w)};
    if (channel == 0) outputs.StoreLse(sequence, kv_head, row, lse);
  }
};

template <int kCount>
__device__ __forceinline__ Partial Join(const Partial (&parts)[kCount]) {
  float largest = -INFINITY;
#pragma unroll
  for (const Partial& part : parts) largest = fmaxf(largest, part.lse);
  float4 sum = {0, 0, 0, 0};
  float total = 0;
#pragma unroll
  for (const Partial& part : parts) {
    const float weight = ptx::Exp2(part.lse - Shift(largest));
    total += weight;
    sum = {fmaf(weight, part.out.x, sum.x), fmaf(weight, part.out.y, sum.y),
           fmaf(weight, part.out.z, sum.z), fmaf(weight, part.out.w, sum.w)};
  }
  const float factor = total == 0 ? 0.0f : __fdividef(1.0f, total);
  return {{sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor},
          largest + __log2f(total)};
}

// The sequence that begins in a share and goes on past it. At most one does.
struct SplitSequence {
  int sequence;
  int pieces;  // 0 if there is none.
};

// Where blocks leave partial results for the merge kernel. All null if no sequence can be split.
struct DecodeWorkspace {
  float* outputs;         // [shares, 2, lanes, tile_rows, head_size]
  float* lses;            // [shares, 2, lanes, tile_rows]
  SplitSequence* splits;  // [shares]
  int share_rows;         // lanes * tile_rows

  static DecodeWorkspace Of(const Tensor& bytes, const DecodePlan& plan, int shares,
                            int head_size) {
    float* const outputs = bytes.as<float>();
    float* const lses = outputs + plan.PartialRows(shares) * head_size;
    return {outputs, lses, reinterpret_cast<SplitSequence*>(lses + plan.PartialRows(shares)),
            plan.lanes.value * plan.tile_rows};
  }

  // A share may hold the first piece of one sequence, and a later piece of another.
  __device__ __forceinline__ int Row(int share, bool first_piece, int share_row) const {
    return (2 * share + first_piece) * share_rows + share_row;
  }
};

// The query rows of a lane.
struct LaneRows {
  int kv_head, first, count;

  __device__ __forceinline__ LaneRows(const DecodePlan& plan, int lane) {
    kv_head = plan.row_tiles.Quotient(lane);
    first = plan.row_tiles.Remainder(lane) * DecodePlan::kTileRows;
    count = min(plan.rows - first, DecodePlan::kTileRows);
  }
};

template <class T>
struct MergeParams {
  Outputs<T> outputs;
  DecodeWorkspace workspace;
  DecodePlan plan;
  int head_size;
};

constexpr int kMergeThreads = 128;

// blockIdx.y is the share. A thread takes four channels of one row.
template <class T>
__global__ void __launch_bounds__(kMergeThreads)
    MergeKernel(const __grid_constant__ MergeParams<T> params) {
  constexpr int kPiecesInFlight = 16;
  const DecodeWorkspace& workspace = params.workspace;
  const int index = 4 * (blockIdx.x * kMergeThreads + threadIdx.x);
  const int share_row = index / params.head_size, channel = index % params.head_size;
  const LaneRows rows(params.plan, share_row / params.plan.tile_rows);
  const int row = share_row % params.plan.tile_rows;

  ptx::WaitForPreviousKernel();
  const SplitSequence split = workspace.splits[blockIdx.y];
  if (split.pieces == 0 || share_row >= workspace.share_rows || row >= rows.count) return;

  Partial joined;
  for (int start = 0; start < split.pieces; start += kPiecesInFlight) {
    Partial parts[kPiecesInFlight + 1];
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      if (start + i >= split.pieces) continue;
      const int source = workspace.Row(blockIdx.y + start + i, start + i == 0, share_row);
      parts[i] = {
          *reinterpret_cast<const float4*>(workspace.outputs + source * params.head_size + channel),
          workspace.lses[source]};
    }
    parts[kPiecesInFlight] = joined;
    joined = Join(parts);
  }
  joined.Store(params.outputs, split.sequence, rows.kv_head, rows.first + row, channel);
}

}  // namespace infiniops::cuda::attention
