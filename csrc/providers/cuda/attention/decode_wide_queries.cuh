// How a block brings a wide tile's queries to shared memory. decode.cuh explains the terms.
//
// Beside the keys that are in flight, a load takes about as long as a tile of keys. So the loads do
// not wait for each other: the queries are copied as they are, and then rotated in place.
#pragma once

#include "providers/cuda/attention/decode_params.cuh"
#include "providers/cuda/attention/decode_queries.cuh"
#include "providers/cuda/attention/lane_rotation.cuh"

namespace infiniops::cuda::attention {

// The queries of one split. A team is the kPackets lanes that hold one head.
template <class T, class Tile>
struct WideQueries {
  const DecodeParams<T, typename Tile::Cache>& params;
  const QueryTile& rows;
  const DecodeSplit& split;
  typename Tile::SharedQueries shared;

  // It waits for the previous kernel. A barrier must follow before the queries are read.
  __device__ __forceinline__ void Load() const {
    const bool is_normal = split.sequence.kind == SequenceKind::kNormal;
    const bool is_folded = is_normal && params.folded.positions;
    const int end_row = is_normal && IsInHead() ? rows.count : 0;
    // With fewer tokens than teams, several teams share a token's heads.
    const int sharing = is_folded ? max(kTeams / params.folded.tokens, 1) : 1;
    const int token = Team() / sharing;
    Factors factors = {};
    if (is_folded) factors = FactorsOf(token);
    ptx::WaitForPreviousKernel();
    Copy(end_row);
    if (is_folded) {
      __syncthreads();
      ApplyFold(factors, token, sharing);
    } else if (params.caches.rotary.pairs) {
#pragma unroll 1
      for (int row = Team(); row < end_row; row += kTeams) {
        Place(row).Store(params.caches.rotary.RotatedQuery(
            Head(row), OwnPacket(), split.sequence.length, params.q.Token(rows.first + row)));
      }
    }
  }

 private:
  using Values = Packet<T, kPacketChannels>;
  using Factors = typename FoldedHeads<T>::HeadFactors;
  static constexpr int kPackets = Tile::kDim / kPacketChannels, kTeams = Tile::kThreads / kPackets;

  static __device__ __forceinline__ int Team() { return threadIdx.x / kPackets; }
  static __device__ __forceinline__ int OwnPacket() { return threadIdx.x % kPackets; }

  __device__ __forceinline__ bool IsInHead() const {
    return OwnPacket() * kPacketChannels < params.head_size;
  }
  __device__ __forceinline__ const T* Head(int row) const {
    return params.q.At(split.index, rows.kv_head, rows.first + row);
  }
  __device__ __forceinline__ SharedQueryPacket<T, typename Tile::Cache, Tile::kDim> Place(
      int row) const {
    return {shared, row, OwnPacket()};
  }
  __device__ __forceinline__ Factors FactorsOf(int token) const {
    return params.folded.Load(kQueryHead, split.index, token, OwnPacket(),
                              IsInHead() && token < params.folded.tokens);
  }

  // Rows from `end_row` on become zeros.
  __device__ __forceinline__ void Copy(int end_row) const {
    constexpr int kRounds = Tile::kRows / kTeams;
    Values values[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = Team() + round * kTeams;
      if (row < end_row) values[round] = Values::Load(Head(row), OwnPacket());
    }
    PrefetchNewToken();
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      Place(Team() + round * kTeams).Store(values[round]);
  }

  // The whole block would wait for these loads when it comes to append.
  __device__ __forceinline__ void PrefetchNewToken() const {
    if (Team() >= params.sharding.sequences.new_keys || !IsInHead()) return;
    for (const SlotArray<T>* added : {&params.caches.new_k, &params.caches.new_v})
      ptx::PrefetchToL1(added->At(split.index, Team(), rows.kv_head) +
                        OwnPacket() * kPacketChannels);
  }

  // A fold has one query tile for each KV head, so the tile has all the tokens. Every team of a
  // warp goes through the same rounds, because they shuffle.
  __device__ __forceinline__ void ApplyFold(Factors factors, int token, int sharing) const {
    constexpr int kHeadsAtOnce = 2;
    const int group = params.q.group.value, tokens = params.folded.tokens;
#pragma unroll 1
    for (int left = tokens; left > 0; left -= kTeams, token += kTeams) {
      const LaneRotation<T> rotation(params.folded, kQueryHead, factors, OwnPacket(), kPackets);
      if (left > kTeams) factors = FactorsOf(token + kTeams);
      const int end_row = token < tokens ? (token + 1) * group : 0;
#pragma unroll 1
      for (int head = 0; head < group; head += kHeadsAtOnce * sharing) {
        const int first = token * group + head + Team() % sharing;
        uint32_t words[kHeadsAtOnce][4] = {};
#pragma unroll
        for (int i = 0; i < kHeadsAtOnce; ++i) {
          if (first + i * sharing >= end_row) continue;
          const Values values = Place(first + i * sharing).Load();
          memcpy(words[i], &values, sizeof values);
        }
#pragma unroll
        for (auto& head_words : words) rotation.Normalize(head_words);
#pragma unroll
        for (auto& head_words : words) rotation.Rotate(head_words);
#pragma unroll
        for (int i = 0; i < kHeadsAtOnce; ++i) {
          if (first + i * sharing < end_row)
            Place(first + i * sharing).Store(BitCast<Values>(words[i]));
        }
      }
    }
  }
};

}  // namespace infiniops::cuda::attention
