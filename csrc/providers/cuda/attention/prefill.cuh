// Attention for many queries, from sm_80 on.
//
// A block owns a tile of query rows of one sequence and one KV head, and each warp 16 or 32 of
// those rows. K and V pass through two stages of shared memory: one fills while the other is
// read, with one barrier a tile. Keys that no row of the block sees are never loaded.
#pragma once

#include "providers/cuda/attention/operands.cuh"
#include "providers/cuda/attention/warp_attention.cuh"

namespace infiniops::cuda::attention {

template <int kDimValue, int kWarpsValue, int kRowTilesValue, int kKeysValue, int kBlocksValue>
struct PrefillTile {
  static constexpr int kDim = kDimValue, kWarps = kWarpsValue;
  static constexpr int kRowTiles = kRowTilesValue, kKeys = kKeysValue;
  static constexpr int kBlocksPerMultiprocessor = kBlocksValue;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpRows = 16 * kRowTiles, kRows = kWarps * kWarpRows;
  static constexpr int kWarpKeys = kKeys / kWarps;  // The keys that each warp loads.
  static constexpr int kSharedBytes = (kRows + 2 * 2 * kKeys) * SharedTile<kDim>::kRowBytes;
};

template <class T>
struct PrefillParams {
  QueryRows<T> out, q;
  SlotArray<T> k, v;
  PackedSequences sequences;
  LayerIndex layer;
  AttentionMask mask;
  float scale;
  int head_size;
  int tiles;          // Of all sequences, for one KV head.
  int section_heads;  // KV heads that run side by side.
};

// Sequence s owns the tiles from this one on. Each gets one spare, which saves a prefix sum.
template <class Tile>
INFINIOPS_HOST_DEVICE int64_t FirstTile(int sequence, int first_query, int group) {
  return int64_t{first_query} * group / Tile::kRows + sequence;
}

// Every warp does the same search, so that none waits for another.
template <class Tile>
__device__ __forceinline__ PackedSequences::Sequence FindSequence(const PackedSequences& sequences,
                                                                  int group, int& tile) {
  const int lane = threadIdx.x % kWarpSize;
  int tail = sequences.batch, sequence = 0;
  for (int start = 0; start < tail; start += kWarpSize) {
    const int candidate = start + lane;
    const bool sound = candidate < sequences.batch && sequences.HasSoundBounds(candidate);
    const unsigned unsound = __ballot_sync(kFullWarp, !sound);
    if (unsound) tail = start + __ffs(unsound) - 1;
    const bool passed =
        candidate < tail &&
        FirstTile<Tile>(candidate + 1, sequences.FirstQuery(candidate + 1), group) <= tile;
    sequence += __popc(__ballot_sync(kFullWarp, passed));
  }
  tile -= FirstTile<Tile>(sequence, sequences.FirstQuery(sequence), group);
  return sequences.Get(sequence, tail);
}

// Writes a warp's rows through shared memory, so that each lane stores 16 adjacent bytes.
template <class T, class Tile, class Attention>
__device__ __forceinline__ void StoreRows(const Attention& attention,
                                          SharedTile<Tile::kDim> staging,
                                          const PrefillParams<T>& params, int kv_head,
                                          int first_row, int rows) {
  const int lane = threadIdx.x % kWarpSize;
  char* const shared = ptx::DynamicShared();
  const auto at = [&](uint32_t address) { return shared + (address - ptx::SharedAddress(shared)); };
  __syncwarp();
#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += 8) {
#pragma unroll
    for (int chunk = 0; chunk < Tile::kDim / kChunkChannels; ++chunk) {
      const float* pair = attention.out[row / 16][chunk] + row / 8 % 2 * 2;
      reinterpret_cast<uint32_t*>(at(staging.Address(lane / 4, 0, row, chunk)))[lane % 4] =
          PackPair<T>(pair[0], pair[1]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += 4) {
    if (row + lane / 8 >= rows) break;
    T* const target = params.out.At(0, kv_head, first_row + row + lane / 8);
#pragma unroll
    for (int chunk = 0; chunk < Tile::kDim / kChunkChannels; chunk += 8) {
      if ((chunk + lane % 8) * kChunkChannels >= params.head_size) break;
      reinterpret_cast<uint4*>(target)[chunk + lane % 8] =
          *reinterpret_cast<const uint4*>(at(staging.Address(lane / 8, lane % 8, row, chunk)));
    }
  }
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerMultiprocessor)
    PrefillKernel(const __grid_constant__ PrefillParams<T> params) {
  using Shared = SharedTile<Tile::kDim>;
  using Attention = WarpAttention<T, Tile::kDim, Tile::kRowTiles, Tile::kKeys>;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  // Last tile first: under a causal mask it is the longest, and short ones then fill the gaps.
  const int turn = blockIdx.x / params.section_heads;
  const int kv_head =
      turn / params.tiles * params.section_heads + blockIdx.x % params.section_heads;
  int tile = params.tiles - 1 - turn % params.tiles;
  const auto sequence = FindSequence<Tile>(params.sequences, params.q.group, tile);
  const int rows = sequence.queries * params.q.group;
  if (int64_t{tile} * Tile::kRows >= rows) return;

  const int layer = params.layer.Read();
  bool poisoned = sequence.kind == SequenceKind::kBad ||
                  (sequence.kind == SequenceKind::kNormal && layer == LayerIndex::kBad);
  const auto keys_seen_by = [&](int row) {
    return params.mask.VisibleKeys(params.q.Token(min(row, rows - 1)), sequence.queries,
                                   sequence.keys);
  };
  const int warp_row = tile * Tile::kRows + warp * Tile::kWarpRows;
  const int packed_row = sequence.first_query * params.q.group + warp_row;
  const int block_keys = poisoned ? 0 : keys_seen_by((tile + 1) * Tile::kRows - 1);
  const int warp_keys = warp_row < rows ? keys_seen_by(warp_row + Tile::kWarpRows - 1) : 0;
  const int unmasked_keys = keys_seen_by(warp_row);

  const Shared all{ptx::SharedAddress(ptx::DynamicShared())};
  const Shared queries = all.Skip(warp * Tile::kWarpRows);
  const auto stage_of = [&](int first_key) {  // K, then V.
    return all.Skip(Tile::kRows + (first_key & Tile::kKeys) * 2);
  };
  const HeadSlots<T> k(params.k, layer, kv_head), v(params.v, layer, kv_head);
  const auto find_slot = [&](int first_key) {
    const int key = first_key + warp * Tile::kWarpKeys + lane % Tile::kWarpKeys;
    if (key >= block_keys) return SequenceSlots::kBad;
    const int slot = sequence.slots[key];
    poisoned |= slot == SequenceSlots::kBad;
    return slot;
  };
  const auto fill = [&](int first_key, int lane_slot) {
    const Shared target = stage_of(first_key).Skip(warp * Tile::kWarpKeys);
#pragma unroll
    for (int row = 0; row < Tile::kWarpKeys; row += 4) {
      const int slot = OfFilledRow(lane_slot, row);
      target.FillFourRows(row, k[slot], slot >= 0, params.head_size);
      target.Skip(Tile::kKeys).FillFourRows(row, v[slot], slot >= 0, params.head_size);
    }
    ptx::CommitCopies();
  };

#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += 4) {
    queries.FillFourRows(row, params.q.At(0, kv_head, packed_row + row + lane / 8),
                         warp_row + row + lane / 8 < rows, params.head_size);
  }
  fill(0, find_slot(0));
  int next_slot = find_slot(Tile::kKeys);

  Attention attention;
  for (int first_key = 0; first_key < block_keys; first_key += Tile::kKeys) {
    ptx::WaitForCopies<0>();
    __syncthreads();
    if (first_key + Tile::kKeys < block_keys) {
      fill(first_key + Tile::kKeys, next_slot);
      next_slot = find_slot(first_key + 2 * Tile::kKeys);
    }
    if (first_key >= warp_keys) continue;
    attention.Attend([&](int row_tile, int step) { return queries.LoadA(row_tile, step); },
                     stage_of(first_key), stage_of(first_key).Skip(Tile::kKeys), params.scale,
                     first_key + Tile::kKeys > unmasked_keys,
                     [&](int row_tile, int half) {
                       return keys_seen_by(warp_row + Attention::Row(row_tile, half)) - first_key;
                     });
  }
  ptx::WaitForCopies<0>();
  attention.Finish(__syncthreads_or(poisoned));
  StoreRows<T, Tile>(attention, queries, params, kv_head, packed_row, rows - warp_row);
}

// As many KV heads as keep their K and V in half of the L2, and a divisor of them all.
inline int SectionHeads(int kv_heads, int64_t bytes_per_head, int l2_bytes) {
  int heads = std::clamp<int64_t>(l2_bytes / 2 / std::max<int64_t>(bytes_per_head, 1), 1, kv_heads);
  while (kv_heads % heads) --heads;
  return heads;
}

template <class T, class Tile>
Status LaunchPrefill(const FlashAttnVarlenFunc& op, const Context& context) {
  const int kv_heads = op.k.shape[-2], head_size = op.q.shape[-1];
  const PackedSequences sequences = op.sequences();
  const auto q = QueryRows<T>::Of(op.q, kv_heads);
  const int64_t tiles = FirstTile<Tile>(sequences.batch + 1, sequences.total_queries, q.group);
  const int64_t bytes_per_head = int64_t{sequences.max_keys} * head_size * 2 * sizeof(T);
  const PrefillParams<T> params{QueryRows<T>::Of(op.out, kv_heads),
                                q,
                                SlotArray<T>::Of(op.k, op.layer.present),
                                SlotArray<T>::Of(op.v, op.layer.present),
                                sequences,
                                LayerOf(op.layer, op.k),
                                {op.causal},
                                op.softmax_scale * kLog2E,
                                head_size,
                                static_cast<int>(tiles),
                                SectionHeads(kv_heads, bytes_per_head, context.device.l2_bytes)};
  return Launch<PrefillKernel<T, Tile>>(
      context, {tiles * kv_heads, dim3(Tile::kThreads), Tile::kSharedBytes}, params);
}

}  // namespace infiniops::cuda::attention
