// Prefill attention for sm_80 and later, in the style of FlashAttention-2.
//
// A block owns a tile of query rows of one sequence and one KV head, and each warp 16 or 32 of
// those rows. K and V pass through two stages of shared memory: one fills while the other is
// read, with one barrier a tile. Keys that no row of the block sees are never loaded.
#pragma once

#include "providers/cuda/attention/store_rows.cuh"
#include "providers/cuda/attention/warp_attention.cuh"

namespace infiniops::cuda::attention {

// The kinds of call that have their own kernel. Each kind compiles in a file of its own.
enum class PrefillKind { kPlain, kOptions /* softcap, ALiBi or a left window */, kFloat8 };

// The tile sizes of the prefill kernel. Giving a warp two row tiles halves its reads of K and V
// from shared memory. At head size 128 they take 128 registers for the output and 64 for the
// scores, out of 255. At head size 256 the output of one row tile takes 128. The options need
// registers too, so their kernels take fewer keys at a time.
template <class T, class CacheType, int kDimValue, bool kOptionsValue>
struct PrefillTile {
  using Cache = CacheType;
  static constexpr bool kOptions = kOptionsValue;
  static constexpr int kDim = kDimValue, kWarps = 4, kBlocksPerSm = 2;
  static constexpr int kRowTiles = kDim <= 128 ? 2 : 1,
                       kKeys = kDim <= (kOptions ? 64 : 128) ? 64 : 32;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpRows = 16 * kRowTiles, kRows = kWarps * kWarpRows;
  static constexpr int kWarpKeys = kKeys / kWarps;  // The keys that each warp loads.
  using SharedQueries = SharedTile<T, kDim>;
  using SharedKeys = SharedTile<Cache, kDim>;
  static constexpr int kSharedBytes =
      kRows * SharedQueries::kRowBytes + 2 * 2 * kKeys * SharedKeys::kRowBytes;
  static_assert(kSharedBytes <= kPortableSharedBytes);
};

// The parameters of PrefillKernel.
template <class T, class Cache>
struct PrefillParams {
  AttentionOutputs<T> outputs;
  QueryRows<T> q;
  SlotArray<Cache> k, v;
  PackedSequences sequences;
  LayerIndex layer;
  Scoring scoring;
  int head_size;
  int tiles;          // Of all sequences, for one KV head.
  int section_heads;  // KV heads that run side by side.
};

// Sequence s owns the tiles from this one on. Each sequence gets one spare tile, which saves a
// prefix sum.
template <class Tile>
INFINIOPS_HOST_DEVICE int64_t FirstTile(int sequence, int first_query, int group) {
  return int64_t{first_query} * group / Tile::kRows + sequence;
}

// Every warp does the same search, so that none waits for another.
template <class Tile>
__device__ __forceinline__ PackedSequences::Bounds FindSequence(const PackedSequences& sequences,
                                                                int group, int& tile) {
  const int lane = threadIdx.x % kWarpSize;
  int tail = sequences.batch, sequence = 0;
  for (int start = 0; start < tail; start += kWarpSize) {
    const int candidate = start + lane;
    const bool valid = candidate < sequences.batch && sequences.HasValidBounds(candidate);
    const unsigned invalid = __ballot_sync(kFullWarp, !valid);
    if (invalid) tail = start + __ffs(invalid) - 1;
    const bool passed =
        candidate < tail &&
        FirstTile<Tile>(candidate + 1, sequences.FirstQuery(candidate + 1), group) <= tile;
    sequence += __popc(__ballot_sync(kFullWarp, passed));
  }
  tile -= FirstTile<Tile>(sequence, sequences.FirstQuery(sequence), group);
  return sequences.Get(sequence, tail);
}

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    PrefillKernel(const __grid_constant__ PrefillParams<T, typename Tile::Cache> params) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL  // There, hopper/ takes every call.
  using Cache = typename Tile::Cache;
  using SharedQueries = typename Tile::SharedQueries;
  using SharedKeys = typename Tile::SharedKeys;
  using Attention = WarpAttention<T, Cache, Tile::kDim, Tile::kRowTiles, Tile::kKeys>;
  BeginKernel();
  const int warp = WarpIndex();

  // Last tile first: under a causal mask it is the longest, and short ones then fill the gaps.
  const int order = blockIdx.x / params.section_heads;
  const int kv_head =
      order / params.tiles * params.section_heads + blockIdx.x % params.section_heads;
  int tile = params.tiles - 1 - order % params.tiles;
  const auto sequence = FindSequence<Tile>(params.sequences, params.q.group.value, tile);
  const int rows = sequence.queries * params.q.group.value;
  if (int64_t{tile} * Tile::kRows >= rows) return;

  const int layer = params.layer.Read();
  const bool is_bad = sequence.kind == SequenceKind::kBad ||
                      (sequence.kind == SequenceKind::kNormal && layer == LayerIndex::kBad);
  const int first_position = AttentionMask::Position(0, sequence.queries, sequence.keys);
  const auto position_of = [&](int row) { return first_position + params.q.Token(row); };
  const int end_position = position_of((tile + 1) * Tile::kRows - 1);
  const int block_end = is_bad ? 0 : params.scoring.mask.EndKey(end_position, sequence.keys);
  const HeadScoring<Tile::kOptions> scoring(params.scoring, kv_head, block_end);
  const int warp_row = tile * Tile::kRows + warp * Tile::kWarpRows;
  const int packed_row = Uniform(sequence.first_query * params.q.group.value + warp_row);
  const int rows_left = Uniform(rows - warp_row);
  const int block_first = scoring.FirstKey(position_of(tile * Tile::kRows));
  // Some row of the warp sees the keys in its range, and every row those in the unmasked one.
  const int top = position_of(warp_row), bottom = position_of(warp_row + Tile::kWarpRows - 1);
  const int warp_first = scoring.FirstKey(top),
            warp_end = warp_row < rows ? scoring.EndKey(bottom) : 0;
  const int unmasked_first = scoring.FirstKey(bottom), unmasked_end = scoring.EndKey(top);

  const SharedQueries all_queries{ptx::SharedAddress(ptx::DynamicShared())};
  const SharedQueries queries = all_queries.Skip(warp * Tile::kWarpRows);
  const auto stage_of = [&](int first_key) {  // K, then V.
    return SharedKeys{all_queries.Skip(Tile::kRows).base}.Skip((first_key & Tile::kKeys) * 2);
  };
  const HeadSlots<Cache> k(params.k, layer, kv_head), v(params.v, layer, kv_head);
  SlotFinder<Tile::kWarpKeys> finder{sequence.slots, block_end, is_bad};
  const auto find_page = [&](int first_key) {
    return finder.Page(first_key + warp * Tile::kWarpKeys);
  };
  const auto fill = [&](int first_key, unsigned page) {
    const int lane_slot = finder.Slot(first_key + warp * Tile::kWarpKeys, page);
    const SharedKeys target = stage_of(first_key).Skip(warp * Tile::kWarpKeys);
    FillKeysAndValues<Tile::kWarpKeys>(target, target.Skip(Tile::kKeys), k, v, lane_slot,
                                       params.head_size);
    ptx::CommitCopies();
  };
  const auto query_of = [&](int row_tile, int half) {
    const int row = packed_row + Attention::Softmax::Row(row_tile, half);
    return QueryScoring{first_position - sequence.first_query + params.q.Token(row),
                        params.scoring.Slope(sequence.index, params.q.Head(kv_head, row))};
  };

#pragma unroll
  for (int row = 0; row < Tile::kWarpRows; row += SharedQueries::kFillRows) {
    const int own = row + SharedQueries::FilledRow();
    queries.Fill(row, params.q.At(0, kv_head, packed_row + own), warp_row + own < rows,
                 params.head_size);
  }
  fill(block_first, find_page(block_first));
  unsigned next_page = find_page(block_first + Tile::kKeys);

  Attention attention;
  for (int first_key = block_first; first_key < block_end; first_key += Tile::kKeys) {
    const int end_key = first_key + Tile::kKeys;
    ptx::WaitForCopies<0>();
    __syncthreads();
    if (end_key < block_end) {
      fill(end_key, next_page);
      next_page = find_page(end_key + Tile::kKeys);
    }
    if (first_key >= warp_end || (Tile::kOptions && end_key <= warp_first)) continue;
    const bool masked = end_key > unmasked_end || (Tile::kOptions && first_key < unmasked_first);
    attention.Attend(
        [&](int row_tile, int step) { return queries.template LoadA<Cache>(row_tile, step); },
        stage_of(first_key), stage_of(first_key).Skip(Tile::kKeys), first_key, scoring, masked,
        query_of);
  }
  ptx::WaitForCopies<0>();
  attention.Finish(__syncthreads_or(finder.poisoned),
                   kIsFloat8<Cache> ? params.scoring.v_scale[kv_head] : 1.0f);
  StoreRows<T, Tile>(attention, queries, params.outputs, params.head_size, /*sequence=*/0, kv_head,
                     packed_row, rows_left);
#endif
}

// As many KV heads as keep their K and V in half of the L2, and a divisor of them all.
inline int SectionHeads(int kv_heads, int64_t bytes_per_head, int l2_bytes) {
  int heads = std::clamp<int64_t>(l2_bytes / 2 / std::max<int64_t>(bytes_per_head, 1), 1, kv_heads);
  while (kv_heads % heads) --heads;
  return heads;
}

template <class T, class Tile>
Status LaunchPrefill(const FlashAttnVarlenFunc& op, const Context& context) {
  using Cache = typename Tile::Cache;
  const int kv_heads = op.k.shape[-2], head_size = op.q.shape[-1];
  const PackedSequences sequences = op.sequences();
  const auto q = QueryRows<T>::Of(op.q, kv_heads);
  const int64_t tiles =
      FirstTile<Tile>(sequences.batch + 1, sequences.total_queries, q.group.value);
  const int64_t bytes_per_head = int64_t{sequences.max_keys} * head_size * 2 * sizeof(Cache);
  const PrefillParams<T, Cache> params{
      AttentionOutputs<T>::Of(op, kv_heads),
      q,
      SlotArray<Cache>::Of(op.k, op.layer.present),
      SlotArray<Cache>::Of(op.v, op.layer.present),
      sequences,
      LayerOf(op.layer, op.k),
      InBase2(op.scoring()),
      head_size,
      static_cast<int>(tiles),
      SectionHeads(kv_heads, bytes_per_head, context.device.l2_bytes)};
  return Launch<PrefillKernel<T, Tile>>(
      context, {tiles * kv_heads, dim3(Tile::kThreads), Tile::kSharedBytes}, params);
}

template <PrefillKind kKind>
Status Prefill(const FlashAttnVarlenFunc& op, const Context& context) {
  const auto launch = [&](auto type, auto cache, auto dim) {
    using T = typename decltype(type)::type;
    using Tile = PrefillTile<T, typename decltype(cache)::type, decltype(dim)::value,
                             kKind != PrefillKind::kPlain>;
    return LaunchPrefill<T, Tile>(op, context);
  };
  return DispatchAttention<kKind == PrefillKind::kFloat8>(launch, op.q, op.k, op.v, op.out);
}

extern template Status Prefill<PrefillKind::kOptions>(const FlashAttnVarlenFunc&, const Context&);
extern template Status Prefill<PrefillKind::kFloat8>(const FlashAttnVarlenFunc&, const Context&);

}  // namespace infiniops::cuda::attention
