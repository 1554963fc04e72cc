// Decode attention for sm_80 and later: split-KV (flash-decoding) with a Stream-K schedule. It is
// bound by the time to read K and V.
//
//   query tile   the query rows of one KV head that a block takes. A narrow one has up to 16, as in
//                ordinary decode. A wide one has up to 64, and takes tree masks.
//   shard        an equal part of the whole batch's keys. It may cover several sequences.
//   split        the keys of one sequence that lie in one shard.
//
// Each block takes one shard for one query tile. Neighbouring blocks have the same shard, so they
// read the same pages at about the same time. A sequence that lies wholly in one shard is written
// straight to the output. The splits of any other go to the workspace, for DecodeMergeKernel.
#pragma once

#include "providers/cuda/attention/decode_narrow.cuh"
#include "providers/cuda/attention/decode_wide.cuh"

namespace infiniops::cuda::attention {

template <class T, class Tile>
__global__ void __maxnreg__(Tile::kRegisters)
    DecodeKernel(const __grid_constant__ DecodeParams<T, typename Tile::Cache> params) {
  params.early.Begin();
  using Block = std::conditional_t<Tile::kIsWide, WideBlock<T, Tile>, NarrowBlock<T, Tile>>;
  Block{params, QueryTile(params.plan, params.plan.query_tiles.Remainder(blockIdx.x))}.Run();
}

inline EarlyReads EarlyReadsOf(const FlashAttnWithKvcache& op, const AttentionFold* fold,
                               const Context& context) {
  if (fold && !EarlyReads::Of(context, fold->rotary.positions, fold->rotary.cos_sin_cache,
                              WeightOf(fold->q_norm), WeightOf(fold->k_norm))
                   .allowed) {
    return {false};
  }
  return EarlyReads::Of(context, op.k_cache, op.v_cache, op.block_table, op.cache_seqlens,
                        op.cache_batch_idx, op.cache_leftpad, op.layer);
}

template <class T, class Tile>
Status LaunchDecode(const FlashAttnWithKvcache& op, const AttentionFold* fold,
                    const Context& context) {
  using Cache = typename Tile::Cache;
  const int queries = op.q.shape[1], heads = op.q.shape[2], head_size = op.q.shape[3];
  const int kv_heads = op.k_cache.shape[-2];
  const DecodePlan plan(queries, heads, kv_heads);
  INFINIOPS_TRY(ExpectWorkspace(context, plan.WorkspaceBytes(head_size)));

  // The grid is one wave of blocks.
  const Device& device = context.device;
  const int resident =
      device.sm_count *
      std::max(1, device.shared_bytes_per_sm / (Tile::kSharedBytes + kReservedSharedBytes));
  const CachedSequences sequences = op.sequences();
  const int wave = plan.Shards(resident, sequences.batch * op.num_splits);
  const int64_t max_tiles = std::max(CeilDiv(sequences.capacity, Tile::kKeys), 1);
  const bool always_whole = sequences.batch <= wave &&
                            max_tiles <= Tile::Shard::kMinTiles + Tile::Shard::kSplitOverheadTiles;
  const bool may_split =
      op.num_splits != 1 && !always_whole && max_tiles * sequences.batch < INT_MAX / 2;
  const int shards = may_split ? wave : sequences.batch;
  constexpr int64_t kShardsToSpare = 8;
  const EarlyReads early = EarlyReadsOf(op, fold, context);
  const bool starts_early = early.allowed && context.has_launched && device.dependent_launch;
  const KeySharding sharding{sequences, Divisor::Of(shards), CeilDiv(sequences.batch, shards),
                             may_split, starts_early && shards >= kShardsToSpare * sequences.batch};
  const bool merges = may_split && shards > 1;
  const auto workspace =
      merges ? DecodeWorkspace::Of(context.workspace, plan, shards, head_size) : DecodeWorkspace{};
  const auto outputs = AttentionOutputs<T>::Of(op, kv_heads);
  const DecodeParams<T, Cache> params{sharding,
                                      plan,
                                      LayerOf(op.layer, op.k_cache),
                                      head_size,
                                      DecodeCaches<T, Cache>::Of(op),
                                      QueryRows<T>::Of(op.q, kv_heads),
                                      InBase2(op.scoring()),
                                      outputs,
                                      workspace,
                                      fold ? FoldedHeads<T>::Of(*fold, queries) : FoldedHeads<T>{},
                                      early,
                                      EarlyReads::Of(context, op.q, op.k, op.v).allowed};
  const LaunchShape decode{int64_t{shards} * plan.query_tiles.value, dim3(Tile::kThreads),
                           Tile::kSharedBytes};
  INFINIOPS_TRY((Launch<DecodeKernel<T, Tile>>(context, decode, params)));
  if (!merges) return {};

  const int rounds = CeilDiv(plan.tile_rows.value, DecodePlan::kNarrowRows);
  LaunchShape merge{CeilDiv(plan.ShardRows() * head_size / 4, kMergeThreads * rounds),
                    dim3(kMergeThreads)};
  merge.blocks_y = shards - 1;
  if (sharding.splits_freely) merge.carveout = CarveoutOfNeighbours(context);
  return Launch<DecodeMergeKernel<T, Tile::kKeys, Tile::kIsWide>>(
      context, merge,
      DecodeMergeParams<T>{sharding, plan, outputs, workspace, Divisor::Of(head_size / 4), rounds});
}

// `fold` is null, or the fold that `op` belongs to.
template <bool kFloat8, bool kIsWide>
Status Decode(const FlashAttnWithKvcache& op, const AttentionFold* fold, const Context& context) {
  const auto launch = [&](auto type, auto cache, auto dim) {
    using T = typename decltype(type)::type;
    using Cache = typename decltype(cache)::type;
    constexpr int kDim = decltype(dim)::value;
    using Tile = std::conditional_t<kIsWide, WideTile<T, Cache, kDim>, NarrowTile<Cache, kDim>>;
    return LaunchDecode<T, Tile>(op, fold, context);
  };
  return DispatchAttention<kFloat8>(launch, op.q, op.k_cache, op.v_cache, op.out, op.k, op.v);
}

// In files of their own, so that they compile beside the rest.
extern template Status Decode<true, false>(const FlashAttnWithKvcache&, const AttentionFold*,
                                           const Context&);
extern template Status Decode<false, true>(const FlashAttnWithKvcache&, const AttentionFold*,
                                           const Context&);
extern template Status Decode<true, true>(const FlashAttnWithKvcache&, const AttentionFold*,
                                          const Context&);

}  // namespace infiniops::cuda::attention
