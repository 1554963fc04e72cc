// One block's work on one piece of a sequence. decode.cuh explains the terms.
//
// Each warp takes its part of every tile through its own ring of shared memory, and meets the
// others only at the end.
#pragma once

#include "providers/cuda/attention/decode_caches.cuh"
#include "providers/cuda/attention/decode_merge.cuh"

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
    const int warp = WarpIndex();
    const Shared ring =
        Shared{ptx::SharedAddress(ptx::DynamicShared())}.Skip(warp * Tile::kRingRows);
    const SequenceSlots slots = params.sequences.Slots(index, sequence);
    const int start = first_key + warp * Tile::kWarpKeys;
    SlotFinder<Tile::kWarpKeys> finder{slots, end_key, sequence.kind == SequenceKind::kBad};

    // All the first look-ups go out before any copy has to wait for one.
    unsigned first_pages[Tile::kStages + 1];
#pragma unroll
    for (int i = 0; i <= Tile::kStages; ++i) first_pages[i] = finder.Page(start + i * Tile::kKeys);
    const bool turns = params.caches.rotary.pairs > 0 && sequence.kind == SequenceKind::kNormal;
    if (turns || (kIsFloat8<Cache> && end_key > sequence.cached_keys)) Prepare(*this);
    Queries queries;
    LoadQueries(queries, turns);
    if (turns) __syncthreads();
#pragma unroll
    for (int i = 0; i < Tile::kStages; ++i) {
      Fill(ring.Skip(2 * Tile::kWarpKeys * i), start + i * Tile::kKeys, finder, first_pages[i]);
    }
    unsigned next_page = first_pages[Tile::kStages];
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
      Fill(keys, key + Tile::kStages * Tile::kKeys, finder, next_page);
      next_page = finder.Page(key + (Tile::kStages + 1) * Tile::kKeys);
      stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
    }
    attention.Finish(__any_sync(kFullWarp, finder.poisoned), params.scoring.v_scale[rows.kv_head]);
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
  __device__ __forceinline__ const T* Query(int row) const {
    return params.q.At(index, rows.kv_head, rows.first + row);
  }

  // In the rings, which are still empty.
  static __device__ __forceinline__ T* TurnedQuery(int row) {
    return reinterpret_cast<T*>(ptx::DynamicShared()) + row * Tile::kDim;
  }

  // Stores new tokens that change on the way, and turns the queries. Inlined, it would put its
  // address arithmetic in front of every piece's first load.
  static __device__ __noinline__ void Prepare(const DecodePiece piece) {
    const DecodeParams<T, Cache>& params = piece.params;
    const RotaryTables<T>& rotary = params.caches.rotary;
    piece.Append</*changed=*/true>(params.sequences.Slots(piece.index, piece.sequence));
#pragma unroll 1
    for (int i = threadIdx.x; rotary.pairs > 0 && i < piece.rows.count * kPackets;
         i += Tile::kThreads) {
      const int row = i / kPackets, packet = i % kPackets;
      if (packet * kPacketChannels >= params.head_size) continue;
      const int position =
          piece.sequence.length + params.q.Token(piece.rows.first + row) * rotary.query_step;
      rotary.Turned(piece.Query(row), packet, position).Store(TurnedQuery(row), packet);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void LoadQueries(Queries& queries, bool turned) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Attention::Row(0, half);
      const T* source = turned ? TurnedQuery(row) : Query(row);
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

  __device__ __forceinline__ void Fill(Shared keys, int key, SlotFinder<Tile::kWarpKeys>& finder,
                                       unsigned page) const {
    if (key < end_key) {
      const int lane_slot = finder.Slot(key, page);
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
      const int token = key - sequence.cached_keys, slot = slots.Find(key);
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

}  // namespace infiniops::cuda::attention
