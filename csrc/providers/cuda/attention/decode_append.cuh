// How the decode kernel appends new tokens. decode.cuh explains the terms.
#pragma once

#include "providers/cuda/attention/decode_params.cuh"

namespace infiniops::cuda::attention {

// For the warps of one ring, whose keys from `key` on are loading into the stage `part`. It applies
// RoPE to the new tokens among those keys, and writes them there in the cache's dtype, so that no
// warp has to read them back from the cache. The first query tile of each KV head also writes the
// cache.
template <class Tile, class T, class Cache>
__device__ __forceinline__ void AppendNewTokens(const DecodeParams<T, Cache>& params,
                                                const QueryTile& rows, int layer,
                                                const DecodeSplit& split, int key,
                                                typename Tile::Shared part) {
  using Values = Packet<T, kPacketChannels>;
  constexpr int kPackets = Tile::kDim / kPacketChannels, kRowsAtOnce = kWarpSize / kPackets;
  const auto& caches = params.caches;
  const auto& sequence = split.sequence;
  const int lane = threadIdx.x % kWarpSize, packet = lane % kPackets, head = rows.kv_head;
  const int end_row = min(sequence.keys - key, Tile::kRingKeys);
  constexpr int kWarps = Tile::kRingKeys / Tile::kWarpKeys;
  const int skipped = kWarps > 1 ? WarpIndex() * kRowsAtOnce : 0;
#pragma unroll 1
  for (int first = max(sequence.cached_keys - key, 0) + skipped; first < end_row;
       first += kWarps * kRowsAtOnce) {
    const int row = first + lane / kPackets, token = key + row - sequence.cached_keys;
    const int slot =
        params.sharding.sequences.Slots(split.index, sequence).Find(key + min(row, end_row - 1));
    const bool is_read = row < end_row && packet * kPacketChannels < params.head_size;
    typename DecodeCaches<T, Cache>::StoredToken stored = {};
    if (params.folded.positions) {
      const auto factors = params.folded.Load(kKeyHead, split.index, token, packet, is_read);
      ptx::WaitForPreviousKernel();
      Values new_key = {}, value = {};
      if (is_read) new_key = Values::Load(caches.new_k.At(split.index, token, head), packet);
      if (is_read) value = Values::Load(caches.new_v.At(split.index, token, head), packet);
      new_key = params.folded.template Apply<kPackets>(kKeyHead, factors, new_key);
      if (is_read) stored = caches.AsInCaches(new_key, value, head, params.scoring);
    } else {
      ptx::WaitForPreviousKernel();
      if (is_read)
        stored = caches.NewToken(split.index, sequence.length, token, head, packet, params.scoring);
    }
    if (row < end_row && slot != SequenceSlots::kBad) {  // The loader has zeroed a bad slot's row.
      if (is_read && rows.first == 0) caches.Store(stored, layer, slot, head, packet);
      stored.k.Store(part.Channels(row, packet * kPacketChannels));
      stored.v.Store(part.Skip(Tile::kRingKeys).Channels(row, packet * kPacketChannels));
    }
    __syncwarp();
  }
}

}  // namespace infiniops::cuda::attention
