// topk_softmax of one row, by one warp.
#pragma once

#include "common/float_order.h"
#include "providers/cuda/elements.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::experts {

struct Router {
  int experts, topk;
  DType dtype;
  bool renormalize;

  static Router Of(const TopkSoftmax& op) {
    return {static_cast<int>(op.experts()), static_cast<int>(op.topk()), op.gating_output.dtype,
            op.renormalize};
  }

  // Shows `visit` each slot and its id, in lane `slot % 32`. `weights` may be null.
  template <class Visit>
  __device__ __forceinline__ void Route(const char* logits, float* weights, Visit visit) const {
    const int lane = threadIdx.x % kWarpSize;
    int held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int id = i * kWarpSize + lane;
      held[i] = id < experts ? RankOf(logits, id) : kNoRank;
    }

    Pick last = {INT32_MAX, -1};
    float largest = 0, total = 0, own = 0;
#pragma unroll 1
    for (int slot = 0; slot < topk; ++slot) {
      Pick best = {kNoRank, 0};
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i * kWarpSize + lane == last.id) held[i] = kNoRank;
        if (held[i] > best.rank) best = {held[i], i * kWarpSize + lane};
      }
#pragma unroll 1
      for (int id = kHeld * kWarpSize + lane; id < experts; id += kWarpSize) {
        const int rank = RankOf(logits, id);
        const bool is_left = rank < last.rank || (rank == last.rank && id > last.id);
        if (is_left && rank > best.rank) best = {rank, id};
      }
      last.rank = __reduce_max_sync(kFullWarp, best.rank);
      last.id = __reduce_min_sync(kFullWarp, best.rank == last.rank ? best.id : INT32_MAX);

      if (slot == 0) largest = ValueOfRank(last.rank);
      if (lane != slot % kWarpSize) continue;
      visit(slot, last.id);
      if (weights && slot >= kWarpSize) weights[slot - kWarpSize] = own;
      own = ValueOfRank(last.rank);
    }
    if (!weights) return;

    const auto chosen = [&](int slot) {
      return expf((slot + kWarpSize < topk ? weights[slot] : own) - largest);
    };
    if (renormalize) {
      for (int slot = lane; slot < topk; slot += kWarpSize) total += chosen(slot);
    } else {
      for (int id = lane; id < experts; id += kWarpSize) total += expf(At(logits, id) - largest);
    }
    total = WarpSum(total);
    for (int slot = lane; slot < topk; slot += kWarpSize) weights[slot] = chosen(slot) / total;
  }

 private:
  static constexpr int kHeld = 4;  // A lane keeps so many ranks in registers, and reads the others.
  static constexpr int kNoRank = INT32_MIN;

  struct Pick {
    int rank, id;
  };

  __device__ __forceinline__ float At(const char* logits, int id) const {
    if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(logits)[id];
    const uint32_t bits = reinterpret_cast<const uint16_t*>(logits)[id];
    return ptx::WidenHighHalfIf(dtype == DType::kFloat16, bits << 16);
  }

  __device__ __forceinline__ int RankOf(const char* logits, int id) const {
    return ArgmaxRank(At(logits, id));
  }
};

}  // namespace infiniops::cuda::experts
