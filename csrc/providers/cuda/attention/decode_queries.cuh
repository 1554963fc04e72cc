// How the decode kernel keeps its queries in shared memory.
#pragma once

#include "providers/cuda/attention/folded_heads.cuh"
#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::attention {

// The place of one packet of a query row, in the ChannelOrder of `Cache`.
template <class T, class Cache, int kDim>
struct SharedQueryPacket {
  using Values = Packet<T, kPacketChannels>;

  SharedTile<T, kDim> queries;
  int row, packet;

  __device__ __forceinline__ void Store(const Values& values) const {
    if constexpr (kIsFloat8<Cache>) {
      const auto pairs = BitCast<uint4>(values);
      Pairs(0) = {pairs.x, pairs.z};
      Pairs(1) = {pairs.y, pairs.w};
    } else {
      values.Store(queries.Channels(row, packet * kPacketChannels));
    }
  }

  __device__ __forceinline__ Values Load() const {
    if constexpr (kIsFloat8<Cache>) {
      const uint2 even = Pairs(0), odd = Pairs(1);
      return BitCast<Values>(uint4{even.x, odd.x, even.y, odd.y});
    } else {
      return Values::Load(queries.Channels(row, packet * kPacketChannels));
    }
  }

 private:
  // For fp8, the even pairs of each 16 channels come before the odd ones.
  __device__ __forceinline__ uint2& Pairs(int parity) const {
    const int channel = packet / 2 * 16 + packet % 2 * 4 + 8 * parity;
    return *reinterpret_cast<uint2*>(queries.Channels(row, channel));
  }
};

}  // namespace infiniops::cuda::attention
