// Attention for a few queries on a long cache, from sm_80 on. The time is that of reading K and V.
//
//   lane    16 query rows of one KV head. Ordinary decode has one lane a KV head.
//   share   an even part of the whole batch's keys, which may span sequences.
//   piece   what one share has of one sequence.
//
// A block takes one share for one lane. Neighbouring blocks are the lanes of a share, so they read
// the same pages at about the same time. Each warp takes 16 keys of every tile through its own ring
// of shared memory, and meets the others only at the end of a piece. A whole sequence goes straight
// to the output; the pieces of any other go to the workspace, for MergeKernel.
#pragma once

#include "providers/cuda/attention/decode_merge.cuh"
#include "providers/cuda/attention/decode_share.cuh"

namespace infiniops::cuda::attention {

template <int kDimValue, int kWarpsValue, int kStagesValue>
struct DecodeTile {
  static constexpr int kDim = kDimValue, kWarps = kWarpsValue, kStages = kStagesValue;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpKeys = 16, kKeys = kWarps * kWarpKeys;
  static constexpr int kRingRows = kStages * 2 * kWarpKeys;  // K, then V, in each stage.
  static constexpr int kRingBytes = kRingRows * SharedTile<kDim>::kRowBytes;
  static constexpr int kSharedBytes = kWarps * kRingBytes;
};

template <class T>
struct DecodeParams {
  QueryRows<T> out, q;
  SlotArray<T> k_cache, v_cache;
  SlotArray<T> k, v;  // The new tokens, with the sequence in the layer's place.
  CachedSequences sequences;
  LayerIndex layer;
  AttentionMask mask;
  DecodeWorkspace workspace;
  DecodePlan plan;
  float scale;
  int head_size, queries, shares;
};

// One block's work on one piece.
template <class T, class Tile>
struct DecodePiece {
  using Attention = WarpAttention<T, Tile::kDim, 1, Tile::kWarpKeys>;
  using Shared = SharedTile<Tile::kDim>;

  // What a warp leaves in its ring at the end. The padding spreads the rows over the banks.
  struct WarpResult {
    float out[DecodePlan::kTileRows][Tile::kDim + 8];
    float lse[DecodePlan::kTileRows];
  };
  static_assert(sizeof(WarpResult) <= Tile::kRingBytes);

  const DecodeParams<T>& params;
  const LaneRows rows;
  const int layer, index;
  const CachedSequences::Sequence sequence;
  const int first_key, end_key;

  static __device__ __forceinline__ WarpResult& ResultOf(int warp) {
    return *reinterpret_cast<WarpResult*>(ptx::DynamicShared() + warp * Tile::kRingBytes);
  }

  __device__ __forceinline__ void Attend() const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const Shared ring =
        Shared{ptx::SharedAddress(ptx::DynamicShared())}.Skip(warp * Tile::kRingRows);
    const SequenceSlots slots = params.sequences.Slots(index);
    const int start = first_key + warp * Tile::kWarpKeys;
    bool poisoned = sequence.kind == SequenceKind::kBad;
    const auto find_slot = [&](int key) {
      key += lane % Tile::kWarpKeys;
      if (key >= end_key) return SequenceSlots::kBad;
      const int slot = slots[key];
      poisoned |= slot == SequenceSlots::kBad;
      return slot;
    };

    // All the first look-ups go out before any copy has to wait for one.
    int first_slots[Tile::kStages + 1];
#pragma unroll
    for (int i = 0; i <= Tile::kStages; ++i) first_slots[i] = find_slot(start + i * Tile::kKeys);
    ptx::Fragment queries[Tile::kDim / 16];
    LoadQueries(queries);
#pragma unroll
    for (int i = 0; i < Tile::kStages; ++i) {
      Fill(ring.Skip(2 * Tile::kWarpKeys * i), start + i * Tile::kKeys, first_slots[i]);
    }
    int next_slot = first_slots[Tile::kStages];
    if (rows.first == 0) Append(slots);

    int visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.first + min(Attention::Row(0, half), rows.count - 1);
      visible[half] = params.mask.VisibleKeys(params.q.Token(row), params.queries, sequence.keys);
    }

    Attention attention;
    for (int key = start, stage = 0; key < end_key; key += Tile::kKeys) {
      const Shared keys = ring.Skip(2 * Tile::kWarpKeys * stage);
      ptx::WaitForCopies<Tile::kStages - 1>();
      __syncwarp();
      attention.Attend([&](int, int step) { return queries[step]; }, keys,
                       keys.Skip(Tile::kWarpKeys), params.scale, /*masked=*/true,
                       [&](int, int half) { return visible[half] - key; });
      __syncwarp();
      Fill(keys, key + Tile::kStages * Tile::kKeys, next_slot);
      next_slot = find_slot(key + (Tile::kStages + 1) * Tile::kKeys);
      stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
    }
    attention.Finish(__any_sync(kFullWarp, poisoned));
    Publish(attention, ResultOf(warp));
  }

  // Joins the warps' results. `store(row, channel, partial)` takes four channels.
  template <class Store>
  __device__ __forceinline__ void Collect(Store store) const {
    for (int i = 4 * threadIdx.x; i < rows.count * Tile::kDim; i += 4 * Tile::kThreads) {
      const int row = i / Tile::kDim, channel = i % Tile::kDim;
      if (channel >= params.head_size) continue;
      Partial parts[Tile::kWarps];
#pragma unroll
      for (int warp = 0; warp < Tile::kWarps; ++warp) {
        const WarpResult& result = ResultOf(warp);
        parts[warp] = {*reinterpret_cast<const float4*>(&result.out[row][channel]),
                       result.lse[row]};
      }
      store(row, channel, Join(parts));
    }
  }

 private:
  __device__ __forceinline__ void LoadQueries(ptx::Fragment (&queries)[Tile::kDim / 16]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Attention::Row(0, half);
      const T* source = params.q.At(index, rows.kv_head, rows.first + row);
#pragma unroll
      for (int block = 0; block < Tile::kDim / 8; ++block) {
        const int channel = Attention::Column(block);
        queries[block / 2].part[block % 2 * 2 + half] =
            row < rows.count && channel < params.head_size
                ? *reinterpret_cast<const uint32_t*>(source + channel)
                : 0;
      }
    }
  }

  // New tokens are read where they came in, so that nobody waits for their store to the cache.
  __device__ __forceinline__ void Fill(Shared target, int key, int lane_slot) const {
    if (key < end_key) {
      const HeadSlots<T> k_cache(params.k_cache, layer, rows.kv_head),
          v_cache(params.v_cache, layer, rows.kv_head);
      const bool has_new = key + Tile::kWarpKeys > sequence.cached_keys;
#pragma unroll
      for (int row = 0; row < Tile::kWarpKeys; row += 4) {
        const int slot = OfFilledRow(lane_slot, row);
        const T *k = k_cache[slot], *v = v_cache[slot];
        const int token = key + row + threadIdx.x % kWarpSize / 8 - sequence.cached_keys;
        if (has_new && token >= 0) {
          k = params.k.At(index, token, rows.kv_head);
          v = params.v.At(index, token, rows.kv_head);
        }
        target.FillFourRows(row, k, slot >= 0, params.head_size);
        target.Skip(Tile::kWarpKeys).FillFourRows(row, v, slot >= 0, params.head_size);
      }
    }
    ptx::CommitCopies();
  }

  // Stores the new tokens that fall in this piece.
  __device__ __forceinline__ void Append(const SequenceSlots& slots) const {
    constexpr int kChunks = Tile::kDim / kChunkChannels;
    const int chunk = threadIdx.x % kChunks;
    if (chunk * kChunkChannels >= params.head_size) return;
    for (int key = max(first_key, sequence.cached_keys) + threadIdx.x / kChunks; key < end_key;
         key += Tile::kThreads / kChunks) {
      const int token = key - sequence.cached_keys;
      const auto k =
          Packet<T, kChunkChannels>::Load(params.k.At(index, token, rows.kv_head), chunk);
      const auto v =
          Packet<T, kChunkChannels>::Load(params.v.At(index, token, rows.kv_head), chunk);
      const int slot = slots[key];
      if (slot == SequenceSlots::kBad) continue;
      k.Store(params.k_cache.At(layer, slot, rows.kv_head), chunk);
      v.Store(params.v_cache.At(layer, slot, rows.kv_head), chunk);
    }
  }

  __device__ __forceinline__ void Publish(const Attention& attention, WarpResult& result) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Attention::Row(0, half);
      if (row >= rows.count) continue;
      if (threadIdx.x % 4 == 0) result.lse[row] = attention.largest[0][half];
#pragma unroll
      for (int block = 0; block < Tile::kDim / 8; ++block) {
        *reinterpret_cast<float2*>(&result.out[row][Attention::Column(block)]) = {
            attention.out[0][block][2 * half], attention.out[0][block][2 * half + 1]};
      }
    }
  }
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kDim <= 128 ? 2 : 1)
    DecodeKernel(const __grid_constant__ DecodeParams<T> params) {
  using Share = DecodeShare<Tile::kKeys>;
  ptx::AllowNextKernel();
  const DecodeWorkspace& workspace = params.workspace;
  const int share_index = blockIdx.x / params.plan.lanes, lane = blockIdx.x % params.plan.lanes;
  const LaneRows rows(params.plan, lane);
  const int layer = params.layer.Read();
  Share share(params.sequences, share_index, params.shares);

  SplitSequence split = {0, 0};
  for (; share.tiles > 0; ++share.sequence, share.first_tile = 0) {
    auto sequence = params.sequences.Get(share.sequence);
    const int all_tiles = Share::TilesOf(sequence);
    const int tiles = static_cast<int>(min(int64_t{all_tiles - share.first_tile}, share.tiles));
    share.tiles -= tiles;
    if (layer == LayerIndex::kBad && sequence.kind == SequenceKind::kNormal)
      sequence = {SequenceKind::kBad, 0, 0};
    const bool first_piece = share.first_tile == 0, whole = tiles == all_tiles;
    if (first_piece && !whole) {
      split = {share.sequence,
               1 + static_cast<int>(CeilDiv(int64_t{all_tiles - tiles}, share.size))};
    }

    const DecodePiece<T, Tile> piece{params,
                                     rows,
                                     layer,
                                     share.sequence,
                                     sequence,
                                     share.first_tile * Tile::kKeys,
                                     min((share.first_tile + tiles) * Tile::kKeys, sequence.keys)};
    piece.Attend();
    __syncthreads();
    piece.Collect([&](int row, int channel, const Partial& partial) {
      if (whole)
        return partial.Store(params.out.At(share.sequence, rows.kv_head, rows.first + row) +
                             channel);
      const int target =
          workspace.Row(share_index, first_piece, lane * params.plan.tile_rows + row);
      *reinterpret_cast<float4*>(workspace.outputs + target * params.head_size + channel) =
          partial.out;
      if (channel == 0) workspace.lses[target] = partial.lse;
    });
    __syncthreads();
  }
  if (params.shares > 1 && lane == 0 && threadIdx.x == 0) workspace.splits[share_index] = split;
}

template <class T, class Tile>
Status LaunchDecode(const FlashAttnWithKvcache& op, const Context& context) {
  const int queries = op.q.shape[1], heads = op.q.shape[2], head_size = op.q.shape[3];
  const int kv_heads = op.k_cache.shape[-2];
  INFINIOPS_TRY(
      ExpectWorkspace(context, DecodeWorkspaceBytes(queries, heads, kv_heads, head_size)));

  // One wave: the driver keeps 1 KB of shared memory for each block.
  const Device& device = context.device;
  const int resident = device.multiprocessors * std::max(1, device.shared_bytes_per_multiprocessor /
                                                                (Tile::kSharedBytes + 1024));
  const DecodePlan plan(queries, heads, kv_heads);
  const int shares = plan.Shares(resident);
  const auto workspace = DecodeWorkspace::Of(context.workspace, plan, shares, head_size);
  const auto out = QueryRows<T>::Of(op.out, kv_heads);
  const auto new_tokens = [](const Tensor& tensor) {
    return tensor.present ? SlotArray<T>::Of(tensor, true) : SlotArray<T>{};
  };
  const DecodeParams<T> params{out,
                               QueryRows<T>::Of(op.q, kv_heads),
                               SlotArray<T>::Of(op.k_cache, op.layer.present),
                               SlotArray<T>::Of(op.v_cache, op.layer.present),
                               new_tokens(op.k),
                               new_tokens(op.v),
                               op.sequences(),
                               LayerOf(op.layer, op.k_cache),
                               {op.causal},
                               workspace,
                               plan,
                               op.softmax_scale * kLog2E,
                               head_size,
                               queries,
                               shares};
  const LaunchShape decode{int64_t{shares} * plan.lanes, dim3(Tile::kThreads), Tile::kSharedBytes};
  INFINIOPS_TRY((Launch<DecodeKernel<T, Tile>>(context, decode, params)));
  if (shares == 1) return {};

  LaunchShape merge{CeilDiv(workspace.share_rows * head_size / 4, kMergeThreads),
                    dim3(kMergeThreads)};
  merge.blocks_y = shares - 1;  // Nothing goes on past the last share.
  merge.dependent = true;
  return Launch<MergeKernel<T>>(context, merge, MergeParams<T>{out, workspace, plan, head_size});
}

}  // namespace infiniops::cuda::attention
