// From the products of queries and keys to scores: scale, softcap, ALiBi and mask.
#pragma once

#include "providers/cuda/attention/tree.cuh"
#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::attention {

// Scores are kept in base 2, since the hardware's exponential is.
inline Scoring InBase2(Scoring scoring) {
  scoring.scale *= kLog2E;
  scoring.softcap *= kLog2E;
  return scoring;
}

// The position and the ALiBi slope of one query row.
struct QueryScoring {
  int position;
  float slope;
};

// The same in a kernel that takes tree masks.
struct TreeQueryScoring : QueryScoring {
  const uint64_t* hidden;  // The row's word of HiddenKeys, which is read only if there is a mask.
};

// The scale, softcap, ALiBi and mask of one KV head in one sequence. Without `kOptions` there is no
// softcap, no ALiBi and no left window, which saves registers in prefill.
template <bool kOptions>
struct HeadScoring {
  const Scoring& scoring;  // In base 2.
  const float scale;
  const int keys;

  __device__ __forceinline__ HeadScoring(const Scoring& scoring, int kv_head, int keys)
      : scoring(scoring),
        scale(kOptions ? scoring.scale * scoring.k_scale[kv_head] : scoring.scale),
        keys(keys) {}

  __device__ __forceinline__ int FirstKey(int position) const {
    return kOptions ? scoring.mask.FirstKey(position) : 0;
  }
  __device__ __forceinline__ int EndKey(int position) const {
    return scoring.mask.EndKey(position, keys);
  }

  // As EndKey, but it also stops where a tree mask starts.
  __device__ __forceinline__ int EndOfSeenKeys(int position) const {
    return scoring.tree.queries ? scoring.tree.FirstKey(keys) : EndKey(position);
  }

  // Whether a tree mask could hide any of `count` keys from `first` on.
  __device__ __forceinline__ bool MeetsTree(int first, int count) const {
    return scoring.tree.queries && first > scoring.tree.FirstKey(keys) - count;
  }

  // Whether a score that is not masked is just its product times a positive `scale`.
  __device__ __forceinline__ bool OnlyScales() const {
    return scale > 0 && !(kOptions && (scoring.softcap != 0 || scoring.slopes));
  }

  // `products` are mma results for the keys from `first_key` on. `query_of(tile, half)` describes
  // each of this lane's rows. Returns a positive scale that the caller must still apply.
  template <int kRowTiles, int kBlocks, class QueryOf>
  __device__ __forceinline__ float Apply(float (&products)[kRowTiles][kBlocks][4], int first_key,
                                         QueryOf query_of) const {
    const int lane_key = first_key + threadIdx.x % 4 * 2;
    const auto for_each_row = [&](auto make_update) {
#pragma unroll
      for (int row = 0; row < 2 * kRowTiles; ++row) {
        const auto update = make_update(query_of(row / 2, row % 2));
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) {
          float& score = products[row / 2][i / 2][row % 2 * 2 + i % 2];
          score = update(score, 8 * (i / 2) + i % 2);
        }
      }
    };

    float factor = scale;
    if (kOptions && scoring.softcap != 0) {
      factor = scoring.softcap;
      const float inner = __fdividef(scale, factor);
      for_each_row([&](QueryScoring) { return [=](float x, int) { return tanhf(x * inner); }; });
    }
    if (kOptions && scoring.slopes) {
      for_each_row([&](QueryScoring query) {
        const float behind = query.position - lane_key, slope = query.slope * kLog2E;
        return [=](float x, int key) { return x * factor - slope * fabsf(behind - key); };
      });
      factor = 1;
    }
    if (!(factor > 0)) {
      for_each_row([&](QueryScoring) { return [=](float x, int) { return x * factor; }; });
      factor = 1;
    }
    if (kOptions && scoring.mask.left != AttentionMask::kNoLimit) {
      for_each_row([&](QueryScoring query) {
        const int first = FirstKey(query.position) - lane_key;
        return [=](float x, int key) { return key >= first ? x : -INFINITY; };
      });
    }
    if constexpr (std::is_same_v<decltype(query_of(0, 0)), TreeQueryScoring>) {
      if (MeetsTree(first_key, 8 * kBlocks)) {
        for_each_row([&](TreeQueryScoring query) {
          const uint64_t hidden = *query.hidden;
          const int column = lane_key - scoring.tree.FirstKey(keys);
          return [=](float x, int key) {
            return HiddenFrom(hidden, column + key / 32 * 32) >> key % 32 & 1 ? -INFINITY : x;
          };
        });
      }
    }
    for_each_row([&](QueryScoring query) {
      const int end = EndKey(query.position) - lane_key;
      return [=](float x, int key) { return key < end ? x : -INFINITY; };
    });
    return factor;
  }
};

}  // namespace infiniops::cuda::attention
