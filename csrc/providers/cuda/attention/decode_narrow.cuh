// The main loop of decode attention for a narrow query tile. decode.cuh explains the terms.
//
// Each warp streams its part of every tile of keys through its own ring buffer in shared memory,
// and the warps synchronise only between splits. Most of a short call's time goes to the
// instructions before the first load and after the last, so the prologue and the epilogue are kept
// short.
#pragma once

#include "providers/cuda/attention/decode_append.cuh"
#include "providers/cuda/attention/decode_loader.cuh"
#include "providers/cuda/attention/decode_queries.cuh"
#include "providers/cuda/attention/warp_attention.cuh"

namespace infiniops::cuda::attention {

// One thread block's work on its shard.
template <class T, class Tile>
struct NarrowBlock {
  using Cache = typename Tile::Cache;
  using Shared = typename Tile::Shared;
  using SharedQueries = SharedTile<T, Tile::kDim>;
  using Attention = WarpAttention<T, Cache, Tile::kDim, 1, Tile::kWarpKeys>;
  using Softmax = typename Attention::Softmax;
  using WarpResult = typename Tile::WarpResult;

  const DecodeParams<T, Cache>& params;
  const QueryTile rows;

  __device__ __forceinline__ void Run() const {
    const int warp = WarpIndex(), layer = params.layer.Read();
    typename Tile::Shard shard(params.sharding, params.plan.query_tiles.Quotient(blockIdx.x));
    const Shared ring =
        Shared{ptx::SharedAddress(ptx::DynamicShared())}.Skip(warp * Tile::kRingRows);
    DecodeLoader<T, Tile> loader(params, shard, rows, layer);
    unsigned poisoned_stages = 0;  // One bit a stage. The lowest is the next to be read.
#pragma unroll 1
    for (int stage = 0; stage < Tile::kStages; ++stage) {
      poisoned_stages |= loader.Fill(ring.Skip(2 * Tile::kWarpKeys * stage)) << stage;
    }

    for (int stage = 0; shard.left > 0;) {
      const DecodeSplit split = shard.Take(params.sharding.sequences, layer);
      int key = split.first_key + warp * Tile::kWarpKeys;
      // The tiles that are already loading get their new tokens now, beside the queries. During the
      // split before, the other warps would have had to wait for that.
#pragma unroll 1
      for (int tile = 0; tile < min(split.tiles, Tile::kStages); ++tile) {
        const Shared part = ring.Skip(2 * Tile::kWarpKeys * ((stage + tile) % Tile::kStages));
        AppendNewTokens<Tile>(params, rows, layer, split, key + tile * Tile::kKeys, part);
      }
      const SharedQueries queries = LoadQueries(split);
      loader.NoteWait();
      const int keys = split.sequence.keys, tokens = params.sharding.sequences.queries;
      const HeadScoring</*options=*/true> scoring(params.scoring, rows.kv_head, keys);
      const auto query_of = [&](int, int half) {
        const int row = rows.first + min(Softmax::Row(0, half), rows.count - 1);
        return QueryScoring{AttentionMask::Position(params.q.Token(row), tokens, keys),
                            params.scoring.Slope(split.index, params.q.Head(rows.kv_head, row))};
      };
      // A warp's keys need no mask if the first of them lies between these two.
      const int first_plain = scoring.FirstKey(keys - 1),
                last_plain = scoring.EndKey(keys - tokens) - Tile::kWarpKeys;

      Attention attention;
      bool poisoned = split.sequence.kind == SequenceKind::kBad;
#pragma unroll 1
      for (int left = split.tiles; left > 0; --left, key += Tile::kKeys) {
        const Shared part = ring.Skip(2 * Tile::kWarpKeys * stage);
        ptx::WaitForCopies<Tile::kStages - 1>();
        __syncwarp();
        if (key < keys) {
          attention.Attend([&](int, int step) { return queries.template LoadA<T>(0, step); }, part,
                           part.Skip(Tile::kWarpKeys), key, scoring,
                           key < first_plain || key > last_plain, query_of);
        }
        __syncwarp();
        poisoned |= poisoned_stages & 1;
        poisoned_stages = poisoned_stages >> 1 | loader.Fill(part) << (Tile::kStages - 1);
        if (left > Tile::kStages) {
          AppendNewTokens<Tile>(params, rows, layer, split, key + Tile::kStages * Tile::kKeys,
                                part);
        }
        stage = stage + 1 == Tile::kStages ? 0 : stage + 1;
      }
      __syncthreads();  // Every warp is done with the queries.
      StoreWarpResult(attention, __any_sync(kFullWarp, poisoned), ResultOf(warp));
      __syncthreads();
      MergeWarps(split);
      __syncthreads();
    }
  }

 private:
  static __device__ __forceinline__ WarpResult& ResultOf(int warp) {
    return reinterpret_cast<WarpResult*>(ptx::DynamicShared() + Tile::kRingsBytes)[warp];
  }

  __device__ __forceinline__ SharedQueries LoadQueries(const DecodeSplit& split) const {
    using Values = Packet<T, kPacketChannels>;
    constexpr int kPackets = Tile::kDim / kPacketChannels;
    const SharedQueries shared{ptx::SharedAddress(&ResultOf(0))};
    const int packet = threadIdx.x % kPackets;
    const bool is_read =
        packet * kPacketChannels < params.head_size && split.sequence.kind == SequenceKind::kNormal;
    // The warp that has the new token gets the last rows, so that the token and the queries load in
    // parallel.
    const int busy_warp = (split.sequence.cached_keys - split.sequence.first_key) / Tile::kWarpKeys;
    const unsigned thread = (threadIdx.x - (busy_warp + 1) * kWarpSize) % Tile::kThreads;
#pragma unroll 1
    for (int row = thread / kPackets; row < Tile::kRows; row += Tile::kThreads / kPackets) {
      Values values = {};
      const T* const head = params.q.At(split.index, rows.kv_head, rows.first + row);
      const int token = params.q.Token(rows.first + row);
      const bool has_packet = is_read && row < rows.count;
      if (!params.folded.positions) {
        ptx::WaitForPreviousKernel();
        if (has_packet)
          values = params.caches.rotary.RotatedQuery(head, packet, split.sequence.length, token);
      } else if (__any_sync(kFullWarp, has_packet)) {
        const auto factors = params.folded.Load(kQueryHead, split.index, token, packet, has_packet);
        ptx::WaitForPreviousKernel();
        if (has_packet) values = Values::Load(head, packet);
        values = params.folded.template Apply<kPackets>(kQueryHead, factors, values);
      }
      SharedQueryPacket<T, Cache, Tile::kDim>{shared, row, packet}.Store(values);
    }
    ptx::WaitForPreviousKernel();
    __syncthreads();
    return shared;
  }

  __device__ __forceinline__ void StoreWarpResult(const Attention& attention, bool poisoned,
                                                  WarpResult& result) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Softmax::Row(0, half);
      const float row_sum = attention.softmax.RowSum(0, half, poisoned);
      if (row >= rows.count) continue;
      if (threadIdx.x % 4 == 0) {
        result.max_and_sum[row] = {attention.softmax.row_max[0][half], row_sum};
      }
#pragma unroll
      for (int block = 0; block < Tile::kDim / 8; ++block) {
        *reinterpret_cast<float2*>(&result.out[row][ChannelOrder<Cache>::Of(block)]) =
            attention.Pair(0, half, block);
      }
    }
  }

  // Merges the warps' results. Each thread takes four channels.
  __device__ __forceinline__ void MergeWarps(const DecodeSplit& split) const {
    constexpr int kColumns = Tile::kDim / 4;
    const int channel = threadIdx.x % kColumns * 4;
    const int end_row = channel < params.head_size ? rows.count : 0;
    const float v_scale = kIsFloat8<Cache> ? params.scoring.v_scale[rows.kv_head] : 1;
#pragma unroll 1
    for (int row = threadIdx.x / kColumns; row < end_row; row += Tile::kThreads / kColumns) {
      PartialResult parts[Tile::kWarps];
#pragma unroll
      for (int warp = 0; warp < Tile::kWarps; ++warp) {
        const WarpResult& result = ResultOf(warp);
        const float2 sums = result.max_and_sum[row];
        parts[warp] = {*reinterpret_cast<const float4*>(&result.out[row][channel]), sums.x, sums.y};
      }
      const PartialResult merged = MergePartials(parts, v_scale);
      if (split.is_whole) {
        merged.Store(params.outputs.At(split.index, rows.kv_head, rows.first + row, channel));
      } else {
        const PartialPlace place = params.workspace.At(blockIdx.x, split.is_first, row, channel);
        *reinterpret_cast<float4*>(place.out) = merged.out;
        if (channel == 0) *place.lse = merged.lse;
      }
    }
  }
};

}  // namespace infiniops::cuda::attention
