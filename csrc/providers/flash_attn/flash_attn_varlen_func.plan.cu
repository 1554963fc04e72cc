#include "providers/flash_attn/planning.cuh"

namespace infiniops::flash_attn {
namespace {

constexpr int kLibraryTileRows = 64;

// The caller's indices, and the arrays for the checked copies that the library gets.
struct SafeVarlenIndices {
  PackedSequences sequences;
  AttentionMask mask;
  LayerIndex layer;
  bool by_row;  // Whether each row of `q` is given to the library as a sequence of its own.
  SafeTable table;
  int32_t *query_bounds, *key_starts, *key_counts, *kinds;
};

// How many leading sequences have valid bounds. The whole block calls it.
__device__ int FindTail(const PackedSequences& all) {
  __shared__ int tail;
  if (threadIdx.x == 0) tail = all.batch;
  __syncthreads();
  for (int index = threadIdx.x; index < all.batch; index += blockDim.x) {
    if (!all.HasValidBounds(index)) atomicMin(&tail, index);
  }
  __syncthreads();
  return tail;
}

__device__ int SequenceOfRow(const PackedSequences& all, int tail, int row) {
  int low = 0, high = tail;
  while (low < high) {
    const int middle = high - (high - low) / 2;
    if (all.FirstQuery(middle) <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// A block for each of the library's sequences, and one for the end of the last.
__device__ void WriteSafeIndices(const SafeVarlenIndices& safe) {
  const PackedSequences& all = safe.sequences;
  const int own = blockIdx.x, tail = FindTail(all), layer = safe.layer.Read();
  const bool is_end = own + 1 == gridDim.x;
  const int index = safe.by_row ? SequenceOfRow(all, tail, own) : min(own, tail);
  const PackedSequences::Bounds sequence = all.Get(index, tail);
  const bool is_normal = sequence.kind == SequenceKind::kNormal;
  bool runs = is_normal && layer != LayerIndex::kBad && sequence.queries > 0;
  if (!is_end) {
    const int first_key =
        safe.mask.FirstKey(AttentionMask::Position(0, sequence.queries, sequence.keys));
    const int end_key = runs ? sequence.keys : 0;
    runs &= !safe.table.CopyRow(index, own, layer, first_key, end_key, end_key).used;
  }

  const SequenceKind kind = is_normal && !runs ? SequenceKind::kBad : sequence.kind;
  if (safe.by_row) {
    SetKinds(safe.kinds, own, !is_end, kind);
  } else if (own == index) {
    SetKinds(safe.kinds, sequence.first_query, sequence.queries, kind);
  }
  if (threadIdx.x > 0) return;
  safe.query_bounds[own] = safe.by_row ? own : sequence.first_query;
  safe.key_starts[own] = runs ? layer * all.total_keys + sequence.slots.first_slot : 0;
  if (!is_end) safe.key_counts[own] = runs ? sequence.keys : 0;
}

// With pages, a tile that sees no key writes its LSE as if that were [batch, heads, max_seqlen_q].
// The library sizes the buffer by the rows of `q`, so those must cover it.
Status MakeRoomForStrayLse(VarlenCall& call) {
  const int64_t rows = call.batch() * call.max_seqlen_q + kLibraryTileRows;
  for (Tensor* tensor : {&call.q, &call.out}) ClaimAtLeast(*tensor, 0, rows);
  return ExpectCountFits("the batch times `max_seqlen_q` times the heads", rows * call.q.shape[1]);
}

}  // namespace

Status MakePlan(const FlashAttnVarlenFunc& op, const Context& context, Plan<VarlenCall>& plan) {
  INFINIOPS_TRY(ExpectPages(op.block_table, op.k));
  INFINIOPS_TRY(ExpectPackets({&op.out, &op.q, &op.k, &op.v}));
  if (op.block_table.present && op.lse.present) {
    return InvalidArgument("flash-attn gives no reliable LSE with `block_table`");
  }

  // With one query a sequence and no ALiBi, the library may make a group's heads the rows of a
  // tile. It then takes row i for sequence i, and writes to a copy of any `out` that it is given.
  const bool by_row = op.max_seqlen_q == 1 && !op.alibi_slopes.present;
  const PackedSequences sequences = op.sequences();
  const int64_t batch = by_row ? sequences.total_queries : sequences.batch;

  VarlenCall call{op, context.new_indices({batch})};
  INFINIOPS_TRY(MergeLayers(op.layer, call.k, call.v));
  call.max_seqlen_q = by_row ? 1 : std::max(sequences.max_queries, 2);
  const int64_t seqlen_k = std::max<int64_t>(sequences.max_keys, call.max_seqlen_q);
  INFINIOPS_TRY(ExpectSeqlenFits(seqlen_k));
  // The caller's own bound, even a loose one, decides how the keys are split.
  call.max_seqlen_k = std::clamp(op.max_seqlen_k, seqlen_k, kMaxSeqlenK);
  call.cu_seqlens_q = context.new_indices({batch + 1});
  call.cu_seqlens_k = context.new_indices({batch + 1});
  if (op.block_table.present) {
    call.block_table = context.new_indices({batch, CeilDiv(seqlen_k, op.k.shape[-3])});
    if (!by_row) INFINIOPS_TRY(MakeRoomForStrayLse(call));
  }
  if (by_row) call.out = {};

  plan.kinds = context.new_indices({sequences.total_queries});
  if (batch > 0) {
    plan.lse = CallForLse(call, call.max_seqlen_k);
    plan.main = call;
  }
  return Launch<WriteSafeIndices>(
      context, batch + 1,
      SafeVarlenIndices{sequences, op.mask(), LayerOf(op.layer, op.k), by_row,
                        SafeTable::Of(op.block_table, op.k, call.block_table),
                        call.cu_seqlens_q.as<int32_t>(), call.cu_seqlens_k.as<int32_t>(),
                        call.key_counts.as<int32_t>(), plan.kinds.as<int32_t>()});
}

}  // namespace infiniops::flash_attn
