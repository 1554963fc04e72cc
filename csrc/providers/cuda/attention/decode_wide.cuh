// The main loop of decode attention for a wide query tile. decode.cuh explains the terms.
//
// Each warp has 16 of the rows, and all warps read the same keys. So the block shares one ring
// buffer, with two barriers for each tile of keys, and no warp's result is merged with another's.
#pragma once

#include "providers/cuda/attention/decode_append.cuh"
#include "providers/cuda/attention/decode_loader.cuh"
#include "providers/cuda/attention/decode_wide_queries.cuh"
#include "providers/cuda/attention/store_rows.cuh"
#include "providers/cuda/attention/warp_attention.cuh"

namespace infiniops::cuda::attention {

// One thread block's work on its shard.
template <class T, class Tile>
struct WideBlock {
  using Cache = typename Tile::Cache;
  using Shared = typename Tile::Shared;
  using SharedQueries = typename Tile::SharedQueries;
  using Attention = WarpAttention<T, Cache, Tile::kDim, 1, Tile::kKeys>;
  using Softmax = typename Attention::Softmax;

  const DecodeParams<T, Cache>& params;
  const QueryTile rows;

  __device__ __forceinline__ void Run() const {
    const int warp = WarpIndex(), layer = params.layer.Read(), warp_row = warp * Tile::kWarpRows;
    typename Tile::Shard shard(params.sharding, params.plan.query_tiles.Quotient(blockIdx.x));
    DecodeLoader<T, Tile> loader(params, shard, rows, layer);
    const auto fill = [&](int stage) {
      return loader.Fill(Stage(stage).Skip(warp * Tile::kWarpKeys));
    };
    unsigned poisoned_stages = 0;  // One bit a stage. The lowest is the next to be read.
#pragma unroll 1
    for (int stage = 0; stage < Tile::kStages; ++stage) poisoned_stages |= fill(stage) << stage;

    for (int stage = 0; shard.left > 0;) {
      const DecodeSplit split = shard.Take(params.sharding.sequences, layer);
      const int keys = split.sequence.keys, tokens = params.sharding.sequences.queries;
      const HeadScoring</*options=*/true> scoring(params.scoring, rows.kv_head, keys);
      int key = split.first_key;
      WideQueries<T, Tile>{params, rows, split, Queries()}.Load();
      loader.NoteWait();
      if (scoring.MeetsTree(key, split.tiles * Tile::kKeys)) {
        Tree().Load(params.scoring.tree, split.index, threadIdx.x, Tile::kThreads);
      }
#pragma unroll 1
      for (int tile = 0; tile < min(split.tiles, Tile::kStages); ++tile) {
        AppendNewTokens<Tile>(params, rows, layer, split, key + tile * Tile::kKeys,
                              Stage((stage + tile) % Tile::kStages));
      }
      __syncthreads();

      const SharedQueries queries = Queries().Skip(warp_row);
      ptx::Fragment kept_queries[Tile::kDim / 16];
#pragma unroll
      for (int step = 0; Tile::kQueriesInRegisters && step < Tile::kDim / 16; ++step)
        kept_queries[step] = queries.template LoadA<T>(0, step);
      const auto queries_at = [&](int, int step) {
        return Tile::kQueriesInRegisters ? kept_queries[step] : queries.template LoadA<T>(0, step);
      };
      const auto query_of = [&](int, int half) {
        const int row = rows.first + min(warp_row + Softmax::Row(0, half), rows.count - 1);
        const int token = params.q.Token(row);
        return TreeQueryScoring{
            {AttentionMask::Position(token, tokens, keys),
             params.scoring.Slope(split.index, params.q.Head(rows.kv_head, row))},
            Tree().of_query + token};
      };
      // A tile of keys needs no mask if the first of them lies between these two.
      const int first_plain = scoring.FirstKey(keys - 1),
                last_plain = scoring.EndOfSeenKeys(keys - tokens) - Tile::kKeys;

      Attention attention;
      bool poisoned = split.sequence.kind == SequenceKind::kBad;
#pragma unroll 1
      for (int left = split.tiles; left > 0; --left, key += Tile::kKeys) {
        const Shared tile = Stage(stage);
        ptx::WaitForCopies<Tile::kStages - 1>();
        __syncthreads();
        if (key < keys && warp_row < rows.count) {
          attention.Attend(queries_at, tile, tile.Skip(Tile::kKeys), key, scoring,
                           key < first_plain || key > last_plain, query_of);
        }
        __syncthreads();
        poisoned |= poisoned_stages & 1;
        poisoned_stages = poisoned_stages >> 1 | fill(stage) << (Tile::kStages - 1);
        if (left > Tile::kStages) {
          AppendNewTokens<Tile>(params, rows, layer, split, key + Tile::kStages * Tile::kKeys,
                                tile);
        }
        stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
      }
      attention.Finish(__syncthreads_or(poisoned),
                       kIsFloat8<Cache> ? params.scoring.v_scale[rows.kv_head] : 1);
      if (split.is_whole) {
        StoreRows<T, Tile>(attention, queries, params.outputs, params.head_size, split.index,
                           rows.kv_head, rows.first + warp_row, rows.count - warp_row);
        __syncthreads();  // The output has passed through the place of the queries.
      } else {
        StorePartial(attention, split, warp_row);
      }
    }
  }

 private:
  static __device__ __forceinline__ Shared Stage(int stage) {
    return Shared{ptx::SharedAddress(ptx::DynamicShared())}.Skip(2 * Tile::kKeys * stage);
  }
  static __device__ __forceinline__ SharedQueries Queries() {
    return {ptx::SharedAddress(ptx::DynamicShared()) + Tile::kQueriesAt};
  }
  static __device__ __forceinline__ HiddenKeys& Tree() {
    return *reinterpret_cast<HiddenKeys*>(ptx::DynamicShared() + Tile::kTreeAt);
  }

  __device__ __forceinline__ void StorePartial(const Attention& attention, const DecodeSplit& split,
                                               int warp_row) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + Softmax::Row(0, half);
      if (row >= rows.count) continue;
      const PartialPlace place =
          params.workspace.At(blockIdx.x, split.is_first, row, ChannelOrder<Cache>::OfLane());
      if (threadIdx.x % 4 == 0) *place.lse = attention.lse[0][half];
#pragma unroll
      for (int block = 0; block < Tile::kDim / 8; ++block) {
        if (ChannelOrder<Cache>::Of(block) < params.head_size) {
          *reinterpret_cast<float2*>(place.out + ChannelOrder<Cache>::OfBlock(block)) =
              attention.Pair(0, half, block);
        }
      }
    }
  }
};

}  // namespace infiniops::cuda::attention
