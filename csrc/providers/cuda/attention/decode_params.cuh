// The decode kernel's shape and parameters. decode.cuh explains the terms.
#pragma once

#include "providers/cuda/attention/decode_caches.cuh"
#include "providers/cuda/attention/decode_merge.cuh"
#include "providers/cuda/attention/tree.cuh"

namespace infiniops::cuda::attention {

// The tile sizes and the shared memory layout for a narrow query tile. It takes at most 99 KB, so
// two blocks fit an SM on Hopper, and one on any other GPU. A third block, or more blocks of fewer
// warps, measured 10% to 15% faster on many short sequences, but up to 4% slower on longer ones.
template <class CacheType, int kDimValue>
struct NarrowTile {
  static constexpr bool kIsWide = false;
  static constexpr int kRows = DecodePlan::kNarrowRows;
  using Cache = CacheType;
  using Shared = SharedTile<Cache, kDimValue>;
  static constexpr int kDim = kDimValue, kWarps = kDim <= 128 ? 4 : 2;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpKeys = kDim == 64 ? 32 : 32 / sizeof(Cache), kKeys = kWarps * kWarpKeys;
  static constexpr int kRingKeys = kWarpKeys;  // In one stage of a ring. Their values follow.
  static constexpr int kStages = 64 * 1024 / (2 * kKeys * Shared::kRowBytes);
  // On Hopper, this limit leaves registers for DecodeMergeKernel to start beside two blocks.
  static constexpr int kRegisters = kCompilingWgmma && kWarps == 4 ? 200 : 255;
  using Shard = DecodeShard<kKeys>;

  // One warp's unnormalised output at the end of a split. The padding avoids bank conflicts.
  struct WarpResult {
    float out[kRows][kDim + 4];
    float2 max_and_sum[kRows];
  };

  static constexpr int kRingRows = kStages * 2 * kRingKeys;
  // Shared memory starts with the warps' ring buffers. Their results follow, in the space that
  // holds the queries until then.
  static constexpr int kRingsBytes = kWarps * kRingRows * Shared::kRowBytes;
  // Last comes a sink, a target that nobody reads, for each query prefetch that can be in flight.
  static constexpr int kPrefetchedSectors = 128, kSinkBytes = 4 * kPrefetchedSectors;
  static constexpr int kSinks = kStages + 1, kSinksAt = kRingsBytes + kWarps * sizeof(WarpResult);
  static constexpr int kSharedBytes = kSinksAt + kSinks * kSinkBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// The same for a wide query tile. The block has one ring buffer, and each warp loads kWarpKeys of
// each tile of keys. The queries follow the ring, and a tree mask follows them.
template <class T, class CacheType, int kDimValue>
struct WideTile {
  static constexpr bool kIsWide = true;
  static constexpr int kRows = DecodePlan::kWideRows, kWarpRows = 16, kWarps = kRows / kWarpRows;
  using Cache = CacheType;
  using Shared = SharedTile<Cache, kDimValue>;
  using SharedQueries = SharedTile<T, kDimValue>;
  static constexpr int kDim = kDimValue, kThreads = kWarps * kWarpSize;
  static constexpr int kKeys = kDim <= 128 ? 64 : 32, kWarpKeys = kKeys / kWarps, kRingKeys = kKeys;
  static constexpr int kQueriesAt = 64 * 1024,
                       kStages = kQueriesAt / (2 * kKeys * Shared::kRowBytes);
  // The reads of shared memory bound the main loop, since every warp reads every key.
  static constexpr bool kQueriesInRegisters = kDim <= 128;
  static constexpr int kRegisters = kCompilingWgmma && kDim <= 128 ? 200 : 255;
  using Shard = DecodeShard<kKeys>;

  static constexpr int kTreeAt = kQueriesAt + kRows * SharedQueries::kRowBytes;
  static constexpr int kSharedBytes = kTreeAt + sizeof(HiddenKeys);
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// The parameters of DecodeKernel.
template <class T, class Cache>
struct DecodeParams {
  KeySharding sharding;
  DecodePlan plan;
  LayerIndex layer;
  int head_size;
  DecodeCaches<T, Cache> caches;
  QueryRows<T> q;
  Scoring scoring;
  AttentionOutputs<T> outputs;
  DecodeWorkspace workspace;
  FoldedHeads<T> folded;
  EarlyReads early;         // Of all but the queries and the new tokens.
  bool prefetches_queries;  // And the new token.
};

}  // namespace infiniops::cuda::attention
