// topk_softmax of one row, by one warp.
#pragma once

#include "common/float_order.h"
#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::experts {

using gemm::Matrix;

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
    const bool is_small =
        dtype != DType::kFloat32 && experts <= kHeld * kWarpSize && topk <= kWarpSize;
    Pick own = {};
    Ranked last = {INT32_MAX, -1};
    float largest = 0;
#pragma unroll 1
    for (int first = 0; first < topk; first += kWarpSize) {
      if (weights && first > 0) weights[first - kWarpSize + lane] = own.logit;
      const int count = min(topk - first, kWarpSize);
      const Pick next = is_small ? PickSmall(logits, count) : PickAfter(logits, count, last);
      if (first == 0) largest = __shfl_sync(kFullWarp, next.logit, 0);
      if (lane < count) own = next, visit(first + lane, next.id);
    }
    if (!weights) return;

    const auto chosen = [&](int slot) {
      return expf((slot + kWarpSize < topk ? weights[slot] : own.logit) - largest);
    };
    float total = 0;
    if (renormalize) {
#pragma unroll 1
      for (int slot = lane; slot < topk; slot += kWarpSize) total += chosen(slot);
    } else {
#pragma unroll 1
      for (int id = lane; id < experts; id += kWarpSize) total += expf(At(logits, id) - largest);
    }
    total = WarpSum(total);
#pragma unroll 1
    for (int slot = lane; slot < topk; slot += kWarpSize) weights[slot] = chosen(slot) / total;
  }

 private:
  static constexpr int kHeld = 8;  // The logits of a small row that a lane has.

  struct Pick {
    float logit;
    int id;
  };
  struct Ranked {
    int rank, id;
  };

  __device__ __forceinline__ float Widen(uint32_t bits) const {
    return ptx::WidenHighHalfIf(dtype == DType::kFloat16, bits << 16);
  }

  __device__ __forceinline__ float At(const char* logits, int id) const {
    if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(logits)[id];
    return Widen(reinterpret_cast<const uint16_t*>(logits)[id]);
  }

  // Both give lane `i` the `i`-th of the next `count` picks. Here, a 16-bit logit's rank and its id
  // make one key, so a pick is a single reduction.
  __device__ __forceinline__ Pick PickSmall(const char* logits, int count) const {
    constexpr uint32_t kSign = 0x8000, kMagnitude = 0x7FFF, kLastId = 0x7FFF;
    const uint32_t infinity = dtype == DType::kFloat16 ? 0x7C00 : 0x7F80;
    const int lane = threadIdx.x % kWarpSize;
    uint32_t keys[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      keys[i] = reinterpret_cast<const uint16_t*>(logits)[min(i * kWarpSize + lane, experts - 1)];
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t magnitude = keys[i] & kMagnitude;
      const uint32_t rank = magnitude > infinity ? kSign + kMagnitude
                            : keys[i] & kSign    ? kSign - magnitude
                                                 : kSign + magnitude;
      keys[i] = rank << 16 | (kLastId - min(i * kWarpSize + lane, experts - 1));
    }
    uint32_t ceiling = UINT32_MAX, own = 0;
#pragma unroll 1
    for (int slot = 0; slot < count; ++slot) {
      uint32_t gap = UINT32_MAX;  // For a key above the ceiling, it wraps round and loses.
#pragma unroll
      for (int i = 0; i < kHeld; ++i) gap = min(gap, ceiling - keys[i]);
      const uint32_t key = ceiling - __reduce_min_sync(kFullWarp, gap);
      if (lane == slot) own = key;
      ceiling = key - 1;
    }
    const uint32_t rank = own >> 16;
    return {Widen(rank < kSign ? 2 * kSign - rank : rank - kSign),
            static_cast<int>(kLastId - (own & kLastId))};
  }

  // Each pick reads the row again.
  __device__ __forceinline__ Pick PickAfter(const char* logits, int count, Ranked& last) const {
    const int lane = threadIdx.x % kWarpSize;
    Ranked own = {};
#pragma unroll 1
    for (int slot = 0; slot < count; ++slot) {
      Ranked best = {INT32_MIN, 0};
#pragma unroll 1
      for (int id = lane; id < experts; id += kWarpSize) {
        const int rank = ArgmaxRank(At(logits, id));
        const bool is_left = rank < last.rank || (rank == last.rank && id > last.id);
        if (is_left && rank > best.rank) best = {rank, id};
      }
      last.rank = __reduce_max_sync(kFullWarp, best.rank);
      last.id = __reduce_min_sync(kFullWarp, best.rank == last.rank ? best.id : INT32_MAX);
      if (lane == slot) own = last;
    }
    return {ValueOfRank(own.rank), own.id};
  }
};

// A topk_softmax that is folded into the kernels of its experts.
struct FoldedRouter {
  Router router;
  Matrix<const char> logits;  // Its data is null if there is none.
  Matrix<float> weights;
  Matrix<int32_t> ids;

  static FoldedRouter Of(const TopkSoftmax& op) {
    return {Router::Of(op), Matrix<const char>::Of(op.gating_output),
            Matrix<float>::Of(op.topk_weights), Matrix<int32_t>::Of(op.topk_ids)};
  }
};

}  // namespace infiniops::cuda::experts
