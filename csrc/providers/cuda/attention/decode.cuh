// Attention for a few queries on a long cache, from sm_80 on. The time is that of reading K and V.
//
//   lane    16 query rows of one KV head. Ordinary decode has one lane a KV head.
//   share   an even part of the keys that the whole batch sees, which may span sequences.
//   piece   what one share has of one sequence.
//
// A block takes one share for one lane. Neighbouring blocks are the lanes of a share, so they read
// the same pages at about the same time. A whole sequence goes straight to the output; the pieces
// of any other go to the workspace, for MergeKernel.
#pragma once

#include "providers/cuda/attention/decode_piece.cuh"
#include "providers/cuda/attention/decode_share.cuh"

namespace infiniops::cuda::attention {

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kDim <= 128 ? 2 : 1)
    DecodeKernel(const __grid_constant__ DecodeParams<T, typename Tile::Cache> params) {
  using Share = DecodeShare<Tile::kKeys>;
  ptx::AllowNextKernel();
  const DecodeWorkspace& workspace = params.workspace;
  const int share_index = params.plan.lanes.Quotient(blockIdx.x),
            lane = params.plan.lanes.Remainder(blockIdx.x);
  const LaneRows rows(params.plan, lane);
  const int layer = params.layer.Read();
  Share share(params.sequences, share_index, params.shares, params.may_split);

  int split_sequence = 0, tiles_left = 0;  // Of the sequence that begins here and goes on.
  for (; share.tiles > 0; ++share.sequence, share.first_tile = 0) {
    auto sequence = params.sequences.Get(share.sequence);
    const int all_tiles = Share::TilesOf(sequence);
    const int tiles = static_cast<int>(min(int64_t{all_tiles - share.first_tile}, share.tiles));
    share.tiles -= tiles;
    if (layer == LayerIndex::kBad && sequence.kind == SequenceKind::kNormal)
      sequence = {SequenceKind::kBad};
    const bool first_piece = share.first_tile == 0, whole = tiles == all_tiles;
    if (first_piece && !whole) split_sequence = share.sequence, tiles_left = all_tiles - tiles;

    const int first_key = sequence.first_key + share.first_tile * Tile::kKeys;
    const DecodePiece<T, Tile> piece{params,
                                     rows,
                                     layer,
                                     share.sequence,
                                     sequence,
                                     first_key,
                                     min(first_key + tiles * Tile::kKeys, sequence.keys)};
    piece.Attend();
    __syncthreads();
    piece.Collect([&](int row, int channel, const Partial& partial) {
      if (whole) {
        return partial.Store(params.outputs, share.sequence, rows.kv_head, rows.first + row,
                             channel);
      }
      const int target =
          workspace.Row(share_index, first_piece, lane * params.plan.tile_rows + row);
      *reinterpret_cast<float4*>(workspace.outputs + target * params.head_size + channel) =
          partial.out;
      if (channel == 0) workspace.lses[target] = partial.lse;
    });
    __syncthreads();
  }
  if (workspace.splits && lane == 0 && threadIdx.x == 0) {
    const int pieces =
        tiles_left ? 1 + static_cast<int>(CeilDiv(int64_t{tiles_left}, share.size)) : 0;
    workspace.splits[share_index] = {split_sequence, pieces};
  }
}

template <class T, class Tile>
Status LaunchDecode(const FlashAttnWithKvcache& op, const Context& context) {
  using Cache = typename Tile::Cache;
  const int queries = op.q.shape[1], heads = op.q.shape[2], head_size = op.q.shape[3];
  const int kv_heads = op.k_cache.shape[-2];
  INFINIOPS_TRY(
      ExpectWorkspace(context, DecodeWorkspaceBytes(queries, heads, kv_heads, head_size)));

  // One wave: the driver keeps 1 KB of shared memory for each block.
  const Device& device = context.device;
  const int resident = device.multiprocessors * std::max(1, device.shared_bytes_per_multiprocessor /
                                                                (Tile::kSharedBytes + 1024));
  const DecodePlan plan(queries, heads, kv_heads);
  const int batch = op.q.shape[0];
  const bool may_split = op.num_splits != 1;
  const int shares = may_split ? plan.Shares(resident, batch * op.num_splits) : batch;
  const bool merges = may_split && shares > 1;
  const auto workspace =
      merges ? DecodeWorkspace::Of(context.workspace, plan, shares, head_size) : DecodeWorkspace{};
  const auto outputs = Outputs<T>::Of(op, kv_heads);
  const DecodeParams<T, Cache> params{outputs,
                                      QueryRows<T>::Of(op.q, kv_heads),
                                      DecodeCaches<T, Cache>::Of(op),
                                      op.sequences(),
                                      LayerOf(op.layer, op.k_cache),
                                      InBase2(op.scoring()),
                                      workspace,
                                      plan,
                                      head_size,
                                      shares,
                                      may_split};
  const LaunchShape decode{int64_t{shares} * plan.lanes.value, dim3(Tile::kThreads),
                           Tile::kSharedBytes};
  INFINIOPS_TRY((Launch<DecodeKernel<T, Tile>>(context, decode, params)));
  if (!merges) return {};

  LaunchShape merge{CeilDiv(workspace.share_rows * head_size / 4, kMergeThreads),
                    dim3(kMergeThreads)};
  merge.blocks_y = shares - 1;  // Nothing goes on past the last share.
  merge.dependent = true;
  return Launch<MergeKernel<T>>(context, merge,
                                MergeParams<T>{outputs, workspace, plan, head_size});
}

template <bool kFloat8>
Status Decode(const FlashAttnWithKvcache& op, const Context& context) {
  const auto launch = [&](auto type, auto cache, auto dim) {
    using Tile = DecodeTile<typename decltype(cache)::type, decltype(dim)::value>;
    return LaunchDecode<typename decltype(type)::type, Tile>(op, context);
  };
  return DispatchAttention<kFloat8>(launch, op.q, op.k_cache, op.v_cache, op.out, op.k, op.v);
}

// In a file of its own, so that it compiles beside the rest.
extern template Status Decode<true>(const FlashAttnWithKvcache&, const Context&);

}  // namespace infiniops::cuda::attention
