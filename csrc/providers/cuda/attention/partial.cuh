// Attention results over disjoint sets of keys, and how split-KV merges them by their log-sum-exps.
// The order is fixed, so the bits are the same each time.
#pragma once

#include "providers/cuda/attention/operands.cuh"
#include "providers/cuda/attention/softmax.cuh"

namespace infiniops::cuda::attention {

// Four channels of one query row's output over some keys. Once it is normalised, `lse` is its
// base-2 log-sum-exp.
struct PartialResult {
  float4 out;
  float lse;
  float total = 1;  // Of the weights in `out`, which are relative to 2^lse.

  template <class T>
  __device__ __forceinline__ void Store(const OutputPlace<T>& place) const {
    *reinterpret_cast<uint2*>(place.channels) = {PackPair<T>(out.x, out.y),
                                                 PackPair<T>(out.z, out.w)};
    if (place.lse) *place.lse = NaturalLse(lse);
  }
};

// The addresses of a PartialResult in the workspace.
struct PartialPlace {
  float *out, *lse;

  __device__ __forceinline__ PartialResult Load() const {
    return {*reinterpret_cast<const float4*>(out), *lse};
  }
};

// A running sum of partial results, each weighted by 2^(its lse - largest).
struct PartialSum {
  float largest = -INFINITY;
  float sums[5] = {};  // The channels', then the weights'.

  // `widen` may raise the largest lse, to one that several lanes agree on.
  template <int kCount, class Widen>
  __device__ __forceinline__ void Add(const PartialResult (&parts)[kCount], Widen widen) {
    float next = largest;
#pragma unroll
    for (const PartialResult& part : parts) next = fmaxf(next, part.lse);
    next = widen(next);
    const float factor = ptx::Exp2(largest - Shift(next));
    largest = next;
#pragma unroll
    for (float& sum : sums) sum *= factor;
#pragma unroll
    for (const PartialResult& part : parts) {
      const float weight = ptx::Exp2(part.lse - Shift(largest));
      const float terms[] = {part.out.x, part.out.y, part.out.z, part.out.w, part.total};
#pragma unroll
      for (int i = 0; i < 5; ++i) sums[i] = fmaf(weight, terms[i], sums[i]);
    }
  }

  __device__ __forceinline__ PartialResult Normalised(float scale = 1) const {
    const float total = sums[4], factor = total == 0 ? 0.0f : __fdividef(scale, total);
    return {{sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor},
            largest + __log2f(total)};
  }
};

template <int kCount>
__device__ __forceinline__ PartialResult MergePartials(const PartialResult (&parts)[kCount],
                                                       float scale) {
  PartialSum sum;
  sum.Add(parts, [](float largest) { return largest; });
  return sum.Normalised(scale);
}

// Merges the results that the previous kernel left at `place_of(0)` to `place_of(splits - 1)`. It
// computes the addresses before it waits for that kernel. The splits are divided among each aligned
// group of `lanes` lanes, a power of two, and every lane of the group gets the result.
template <int kInFlight, int kMaxLanes, class PlaceOf>
__device__ __forceinline__ PartialResult MergeSplits(int splits, int lanes, PlaceOf place_of) {
  const auto across_lanes = [&](float value, auto combine) {
#pragma unroll
    for (int gap = 1; gap < kMaxLanes; gap *= 2) {
      const float other = __shfl_xor_sync(kFullWarp, value, gap);
      value = gap < lanes ? combine(value, other) : value;
    }
    return value;
  };
  PartialPlace places[kInFlight];
  int first = threadIdx.x & (lanes - 1);
  const auto find_places = [&] {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) places[i] = place_of(first + i * lanes);
  };
  find_places();
  PartialSum sum;
#pragma unroll 1
  for (int left = splits;; first += kInFlight * lanes, find_places()) {
    ptx::WaitForPreviousKernel();
    PartialResult parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      parts[i] = first + i * lanes < splits ? places[i].Load() : PartialResult{{}, -INFINITY};
    }
    sum.Add(parts, [&](float own) {
      return across_lanes(own, [](float a, float b) { return fmaxf(a, b); });
    });
    if ((left -= kInFlight * lanes) <= 0) break;
  }
#pragma unroll
  for (float& own : sum.sums) own = across_lanes(own, [](float a, float b) { return a + b; });
  return sum.Normalised();
}

}  // namespace infiniops::cuda::attention
