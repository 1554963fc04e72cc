// From the products of a step to the weights P, and to the gradients of the scores.
//
// Both are transposed: a warp has mma's results for 16 keys, and a column is a query. Queries past
// the sequence's end need no mask, since all that is loaded for them is zeros.
#pragma once

#include "providers/cuda/attention/backward/plan.cuh"
#include "providers/cuda/attention/softmax.cuh"

namespace infiniops::cuda::attention::backward {

// A warp's block of a step: the 16 keys from `key` on, and 8 * kBlocks queries from `query` on.
template <class T, int kBlocks>
struct ScoreBlock {
  using Products = float[kBlocks][4];
  using Operands = ptx::Fragment[kBlocks / 2];

  // A value for each of a lane's queries: in registers if there is room, else loaded at each use.
  struct Columns {
    static constexpr bool kInRegisters = kBlocks <= 8;

    const float2* source;
    float2 pairs[kBlocks];

    __device__ __forceinline__ float operator[](int i) const {
      const float2 pair = kInRegisters ? pairs[i / 4] : source[i / 4 * 4];
      return i % 2 ? pair.y : pair.x;
    }
  };

  const Scoring& scoring;  // In base 2.
  const Step& step;
  int key, query;

  // `values` has one for each query of the step.
  __device__ __forceinline__ Columns Load(const float* values) const {
    Columns own{reinterpret_cast<const float2*>(values + LaneQuery())};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) own.pairs[block] = own.source[4 * block];
    return own;
  }

  // Whether any weight may be hidden. `keys` are those of the tile.
  __device__ __forceinline__ bool NeedsMask(int keys) const {
    return (query - (key + 15) < step.least_ahead) | (key + 16 > keys) |
           (query + 8 * kBlocks - 1 - key > step.most_ahead);
  }

  // With a soft cap, call this first, on K Q' and V dout'. No registers are left to keep the cap's
  // derivative in, so it goes into the second now, where Differentiate will subtract the deltas.
  __device__ __forceinline__ void Cap(Products& products, Products& dweights,
                                      const float* deltas) const {
    const float inner = __fdividef(scoring.scale, scoring.softcap);
    const Columns own = Load(deltas);
    Update(dweights, [&](float x, int i) {
      const float tanh = products[i / 4][i % 4] = tanhf(products[i / 4][i % 4] * inner);
      return own[i] + (x - own[i]) * (1 - tanh * tanh);
    });
  }

  // Turns K Q' into the weights.
  __device__ __forceinline__ void Weigh(Products& products, const Columns& lses) const {
    float scale = scoring.softcap != 0 ? scoring.softcap : scoring.scale;
    if (scoring.slopes) {
      const float distance = step.position + LaneAhead(), slope = step.slope;
      Update(products,
             [&](float x, int i) { return x * scale - slope * fabsf(distance + Ahead(i)); });
      scale = 1;
    }
    Update(products, [&](float x, int i) { return ptx::Exp2(x * scale - lses[i]); });
  }

  __device__ __forceinline__ void Mask(Products& weights, int keys) const {
    // A bit for each of the lane's queries that is fewer than `count` after its first.
    const auto before = [](int count) {
      return __funnelshift_lc(~0u, 0, max((count >> 3) * 2 + min(count & 7, 2), 0));
    };
    uint32_t seen[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int ahead = LaneAhead() - 8 * half;
      const uint32_t band = before(step.most_ahead + 1 - ahead) & ~before(step.least_ahead - ahead);
      seen[half] = LaneKey() + 8 * half < keys ? band : 0;
    }
    Update(weights,
           [&](float x, int i) { return seen[i % 4 / 2] & 1u << (i / 4 * 2 + i % 2) ? x : 0; });
  }

  // Turns V dout' into the gradients of K Q', but for the softmax scale.
  __device__ __forceinline__ void Differentiate(const Products& weights, Products& dweights,
                                                const Columns& deltas) const {
    Update(dweights, [&](float x, int i) { return weights[i / 4][i % 4] * (x - deltas[i]); });
  }

  static __device__ __forceinline__ void Round(const Products& values, Operands& operands) {
#pragma unroll
    for (int i = 0; i < kBlocks / 2; ++i) operands[i] = AsOperand<T>(values, i);
  }

 private:
  __device__ __forceinline__ int LaneKey() const { return key + threadIdx.x % kWarpSize / 4; }
  __device__ __forceinline__ int LaneQuery() const { return query + threadIdx.x % 4 * 2; }

  // Query minus key: for a lane's first element, and from that one to its i-th.
  __device__ __forceinline__ int LaneAhead() const { return LaneQuery() - LaneKey(); }
  static __device__ __forceinline__ constexpr int Ahead(int i) {
    return i / 4 * 8 + i % 2 - i % 4 / 2 * 8;
  }

  template <class Function>
  static __device__ __forceinline__ void Update(Products& values, Function function) {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) values[i / 4][i % 4] = function(values[i / 4][i % 4], i);
  }
};

}  // namespace infiniops::cuda::attention::backward
