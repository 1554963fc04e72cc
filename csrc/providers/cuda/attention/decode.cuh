// Attention for a few queries on a long cache, from sm_80 on. The time is that of reading K and V.
//
//   lane    16 query rows of one KV head. Ordinary decode has one lane a KV head.
//   share   an even part of the keys that the whole batch sees, which may span sequences.
//   piece   what one share has of one sequence.
//
// A block takes one share for one lane. Neighbouring blocks are the lanes of a share, so they read
// the same pages at about the same time. Each warp takes its part of every tile through its own
// ring of shared memory, and meets the others only at the end of a piece. A whole sequence goes
// straight to the output; the pieces of any other go to the workspace, for MergeKernel.
#pragma once

#include "providers/cuda/attention/decode_append.cuh"
#include "providers/cuda/attention/decode_merge.cuh"
#include "providers/cuda/attention/decode_share.cuh"

namespace infiniops::cuda::attention {

// 96 KB at every head size: two blocks on a Hopper multiprocessor, one where there is only 99 KB.
template <class CacheType, int kDimValue>
struct DecodeTile {
  using Cache = CacheType;
  using Shared = SharedTile<Cache, kDimValue>;
  static constexpr int kDim = kDimValue, kWarps = 512 / kDim, kStages = 3;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpKeys = 32 / sizeof(Cache), kKeys = kWarps * kWarpKeys;
  static constexpr int kRingRows = kStages * 2 * kWarpKeys;  // K, then V, in each stage.
  static constexpr int kRingBytes = kRingRows * Shared::kRowBytes;
  static constexpr int kSharedBytes = kWarps * kRingBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

template <class T, class Cache>
struct DecodeParams {
  Outputs<T> outputs;
  QueryRows<T> q;
  DecodeCaches<T, Cache> caches;
  CachedSequences sequences;
  LayerIndex layer;
  Scoring scoring;
  DecodeWorkspace workspace;
  DecodePlan plan;
  int head_size, shares;
  bool may_split;  // If not, each sequence is a share.
};

// One block's work on one piece.
template <class T, class Tile>
struct DecodePiece {
  using Cache = typename Tile::Cache;
  using Shared = typename Tile::Shared;
  using Attention = WarpAttention<T, Cache, Tile::kDim, 1, Tile::kWarpKeys>;
  using Queries = ptx::Fragment[Tile::kDim / 16];
  static constexpr int kPackets = Tile::kDim / kPacketChannels;  // In a head.

  // What a warp leaves in its ring at the end. The padding spreads the rows over the banks.
  struct WarpResult {
    float out[DecodePlan::kTileRows][Tile::kDim + 8];
    float lse[DecodePlan::kTileRows];
  };
  static_assert(sizeof(WarpResult) <= Tile::kRingBytes);

  const DecodeParams<T, Cache>& params;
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
    const SequenceSlots slots = params.sequences.Slots(index, sequence);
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
    if (params.caches.ChangesTokens() && end_key > sequence.cached_keys) {
      Append</*changed=*/true>(slots);
      __syncthreads();
    }
    Queries queries;
    LoadQueries(queries);
#pragma unroll
    for (int i = 0; i < Tile::kStages; ++i) {
      Fill(ring.Skip(2 * Tile::kWarpKeys * i), start + i * Tile::kKeys, first_slots[i]);
    }
    int next_slot = first_slots[Tile::kStages];
    if (!params.caches.ChangesTokens() && rows.first == 0) Append</*changed=*/false>(slots);

    const HeadScoring</*options=*/true> scoring(params.scoring, rows.kv_head, sequence.keys);
    QueryScoring lane_queries[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.first + min(Attention::Row(0, half), rows.count - 1);
      lane_queries[half] = {
          AttentionMask::Position(params.q.Token(row), params.sequences.queries, sequence.keys),
          params.scoring.Slope(index, params.q.Head(rows.kv_head, row))};
    }

    Attention attention;
    for (int key = start, stage = 0; key < end_key; key += Tile::kKeys) {
      const Shared keys = ring.Skip(2 * Tile::kWarpKeys * stage);
      ptx::WaitForCopies<Tile::kStages - 1>();
      __syncwarp();
      attention.Attend([&](int, int step) { return queries[step]; }, keys,
                       keys.Skip(Tile::kWarpKeys), key, scoring, /*masked=*/true,
                       [&](int, int half) { return lane_queries[half]; });
      __syncwarp();
      Fill(keys, key + Tile::kStages * Tile::kKeys, next_slot);
      next_slot = find_slot(key + (Tile::kStages + 1) * Tile::kKeys);
      stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
    }
    attention.Finish(__any_sync(kFullWarp, poisoned), params.scoring.v_scale[rows.kv_head]);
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
  __device__ __forceinline__ void LoadQueries(Queries& queries) const {
    const RotaryTables<T>& rotary = params.caches.rotary;
    const auto query = [&](int row) { return params.q.At(index, rows.kv_head, rows.first + row); };
    if (rotary.pairs == 0 || sequence.kind != SequenceKind::kNormal)
      return LoadRows(queries, query);

    // The block turns them together, in the rings, which are still empty.
    const auto turned = [](int row) {
      return reinterpret_cast<T*>(ptx::DynamicShared()) + row * Tile::kDim;
    };
#pragma unroll 1
    for (int i = threadIdx.x; i < rows.count * kPackets; i += Tile::kThreads) {
      const int row = i / kPackets, packet = i % kPackets;
      if (packet * kPacketChannels >= params.head_size) continue;
      const int position = sequence.length + params.q.Token(rows.first + row) * rotary.query_step;
      rotary.Turned(query(row), packet, position).Store(turned(row), packet);
    }
    __syncthreads();
    LoadRows(queries, turned);
    __syncthreads();
  }

  template <class RowAt>
  __device__ __forceinline__ void LoadRows(Queries& queries, RowAt row_at) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Attention::Row(0, half);
      const T* source = row_at(row);
#pragma unroll
      for (int block = 0; block < Tile::kDim / 8; ++block) {
        const int channel = ChannelOrder<Cache>::Of(block);
        queries[block / 2].part[block % 2 * 2 + half] =
            row < rows.count && channel < params.head_size
                ? *reinterpret_cast<const uint32_t*>(source + channel)
                : 0;
      }
    }
  }

  __device__ __forceinline__ void Fill(Shared keys, int key, int lane_slot) const {
    if (key < end_key) {
      const HeadSlots<Cache> k(params.caches.k, layer, rows.kv_head),
          v(params.caches.v, layer, rows.kv_head);
      if (params.caches.ChangesTokens() ||
          min(key + Tile::kWarpKeys, end_key) <= sequence.cached_keys) {
        FillKeysAndValues<Tile::kWarpKeys>(keys, keys.Skip(Tile::kWarpKeys), k, v, lane_slot,
                                           params.head_size);
      } else if constexpr (!kIsFloat8<Cache>) {
        FillWithNew(keys, key, lane_slot, k, v);
      }
    }
    ptx::CommitCopies();
  }

  // New tokens that are stored unchanged are read where they came in, so that nobody waits for the
  // store.
  __device__ __forceinline__ void FillWithNew(Shared keys, int key, int lane_slot,
                                              const HeadSlots<T>& k_cache,
                                              const HeadSlots<T>& v_cache) const {
#pragma unroll 1
    for (int row = 0; row < Tile::kWarpKeys; row += Shared::kFillRows) {
      const int slot = Shared::OfFilledRow(lane_slot, row);
      const int token = key + row + Shared::FilledRow() - sequence.cached_keys;
      const T* k = token < 0 ? k_cache[slot] : params.caches.new_k.At(index, token, rows.kv_head);
      const T* v = token < 0 ? v_cache[slot] : params.caches.new_v.At(index, token, rows.kv_head);
      keys.Fill(row, k, slot >= 0, params.head_size);
      keys.Skip(Tile::kWarpKeys).Fill(row, v, slot >= 0, params.head_size);
    }
  }

  // Stores the new tokens that fall in this piece. If they are `kChanged` on the way, each lane of
  // the KV head stores the same bits, and reads back its own.
  template <bool kChanged>
  __device__ __forceinline__ void Append(const SequenceSlots& slots) const {
    using Values = Packet<T, kPacketChannels>;
    const DecodeCaches<T, Cache>& caches = params.caches;
    const int packet = threadIdx.x % kPackets, head = rows.kv_head;
    if (packet * kPacketChannels >= params.head_size) return;
#pragma unroll 1
    for (int key = max(first_key, sequence.cached_keys) + threadIdx.x / kPackets; key < end_key;
         key += Tile::kThreads / kPackets) {
      const int token = key - sequence.cached_keys, slot = slots[key];
      const T* new_key = caches.new_k.At(index, token, head);
      const Values v = Values::Load(caches.new_v.At(index, token, head), packet);
      const Values k = kChanged ? caches.rotary.Turned(new_key, packet, sequence.length + token)
                                : Values::Load(new_key, packet);
      if (slot == SequenceSlots::kBad) continue;
      AsStored<Cache>(k, params.scoring.k_scale[head])
          .Store(caches.k.At(layer, slot, head), packet);
      AsStored<Cache>(v, params.scoring.v_scale[head])
          .Store(caches.v.At(layer, slot, head), packet);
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
        *reinterpret_cast<float2*>(&result.out[row][ChannelOrder<Cache>::Of(block)]) = {
            attention.out[0][block][2 * half], attention.out[0][block][2 * half + 1]};
      }
    }
  }
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kDim <= 128 ? 2 : 1)
    DecodeKernel(const __grid_constant__ DecodeParams<T, typename Tile::Cache> params) {
  using Share = DecodeShare<Tile::kKeys>;
  ptx::AllowNextKernel();
  const DecodeWorkspace& workspace = params.workspace;
  const int share_index = blockIdx.x / params.plan.lanes, lane = blockIdx.x % params.plan.lanes;
  const LaneRows rows(params.plan, lane);
  const int layer = params.layer.Read();
  Share share(params.sequences, share_index, params.shares, params.may_split);

  SplitSequence split = {0, 0};
  for (; share.tiles > 0; ++share.sequence, share.first_tile = 0) {
    auto sequence = params.sequences.Get(share.sequence);
    const int all_tiles = Share::TilesOf(sequence);
    const int tiles = static_cast<int>(min(int64_t{all_tiles - share.first_tile}, share.tiles));
    share.tiles -= tiles;
    if (layer == LayerIndex::kBad && sequence.kind == SequenceKind::kNormal)
      sequence = {SequenceKind::kBad};
    const bool first_piece = share.first_tile == 0, whole = tiles == all_tiles;
    if (first_piece && !whole) {
      split = {share.sequence,
               1 + static_cast<int>(CeilDiv(int64_t{all_tiles - tiles}, share.size))};
    }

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
  if (workspace.splits && lane == 0 && threadIdx.x == 0) workspace.splits[share_index] = split;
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
  const LaunchShape decode{int64_t{shares} * plan.lanes, dim3(Tile::kThreads), Tile::kSharedBytes};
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
