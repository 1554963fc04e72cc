#include "providers/flash_attn/planning.cuh"

namespace infiniops::flash_attn {
namespace {

constexpr int kMaxBlocksInYOrZ = 65535;

// The caller's indices, and the arrays for the checked copies that the library gets.
struct SafeKvcacheIndices {
  CachedSequences sequences;
  LayerIndex layer;
  int cache_rows;
  SafeTable table;
  int32_t *lengths, *rows, *pads, *kinds;  // `rows` and `pads` may be null.
};

// A block for each sequence.
__device__ void WriteSafeIndices(const SafeKvcacheIndices& safe) {
  const CachedSequences& all = safe.sequences;
  const int index = blockIdx.x, layer = safe.layer.Read();
  const CachedSequences::Lengths sequence = all.Get(index);
  const bool is_normal = sequence.kind == SequenceKind::kNormal;
  const bool is_valid = is_normal && layer != LayerIndex::kBad;
  const SafeTable::BadPages bad = safe.table.CopyRow(
      index, index, layer, sequence.first_key, sequence.cached_keys, is_valid ? sequence.keys : 0);
  const bool is_poisoned = is_normal && (!is_valid || bad.used);
  SetKinds(safe.kinds, index * all.queries, all.queries,
           is_poisoned ? SequenceKind::kBad : sequence.kind);
  if (threadIdx.x > 0) return;

  // A bad page that is only read does not stop an append. The library has no write mask, but a
  // length that leaves no keys after the append makes it return before it touches the cache.
  const bool runs = is_valid && !(all.new_keys > 0 ? bad.written : bad.used);
  safe.lengths[index] = runs ? sequence.length : -all.new_keys;
  if (safe.pads) safe.pads[index] = runs ? sequence.length - sequence.cached_keys : 0;
  if (safe.rows) {
    safe.rows[index] = runs ? layer * safe.cache_rows + (all.rows ? all.rows[index] : index) : 0;
  }
}

// The library gives each split a grid row, and counts their float32 results in 32 bits.
int64_t SafeSplits(const FlashAttnWithKvcache& op) {
  const int64_t values = op.q.shape.DropLast().count() * RoundUp(op.q.shape[-1], 64);
  const bool can_split = op.q.shape[0] * op.q.shape[2] <= kMaxBlocksInYOrZ;
  return std::min(op.num_splits, can_split ? std::max<int64_t>(INT32_MAX / values, 1) : 1);
}

// The library stores no key that is left of every query's window. With the new keys as the
// queries, each seeing itself, it stores them all.
std::optional<FlashAttnWithKvcache> CallForStore(FlashAttnWithKvcache call, int64_t seqlen_k) {
  if (!call.k.present || !Limits(call.window_left, seqlen_k)) return std::nullopt;
  const int64_t new_keys = call.k.shape[1];
  if (new_keys <= call.q.shape[1] + call.window_left || new_keys > seqlen_k) return std::nullopt;
  call.q = call.k;
  call.out = call.alibi_slopes = {};
  call.window_left = call.window_right = 0;
  call.num_splits = 1;
  return call;
}

// Under a window too wide to limit anything, the library would rotate all queries by the same
// position.
void KeepQueriesAdvancing(FlashAttnWithKvcache& call, int64_t seqlen_k) {
  const bool advance = call.rotary_cos.present && call.q.shape[1] > 1 && call.query_position_step();
  if (advance && !Limits(call.window_left, seqlen_k) && !Limits(call.window_right, seqlen_k)) {
    call.window_right = seqlen_k - 1;
  }
}

// In plain decoding, the library makes a group's heads the queries of their KV head. Done here, it
// runs the same kernel, and spares the host six calls of torch.
void GroupHeadsAsQueries(FlashAttnWithKvcache& call) {
  const int64_t kv_heads = call.k_cache.shape[-2], group = call.q.shape[2] / kv_heads;
  if (call.q.shape[1] > 1 || group == 1) return;
  if (call.window_left >= 0 || call.window_right > 0 || call.alibi_slopes.present) {
    call.out = {};  // A library that regrouped this call too would want another shape.
    return;
  }
  call.window_right = -1;
  for (Tensor* tensor : {&call.q, &call.out}) {
    tensor->shape = {tensor->shape[0], group, kv_heads, tensor->shape[3]};
    tensor->strides[1] = tensor->strides[2];
    tensor->strides[2] *= group;
  }
}

}  // namespace

Status MakePlan(const FlashAttnWithKvcache& op, const Context& context,
                Plan<FlashAttnWithKvcache>& plan) {
  if (op.tree_mask.present) return InvalidArgument("the library has no `tree_mask`");
  INFINIOPS_TRY(ExpectPages(op.block_table, op.k_cache));
  INFINIOPS_TRY(ExpectPackets({&op.out, &op.q, &op.k, &op.v, &op.k_cache, &op.v_cache}));
  const CachedSequences sequences = op.sequences();
  if (op.rotary_cos.present && sequences.new_keys == 0) {
    return InvalidArgument("rotary needs at least 1 new token, got `k` of ", op.k.shape);
  }

  FlashAttnWithKvcache call = op;
  INFINIOPS_TRY(MergeLayers(op.layer, call.k_cache, call.v_cache));
  const int64_t batch = sequences.batch, page_size = op.k_cache.shape[-3];
  GroupHeadsAsQueries(call);
  int64_t seqlen_k = std::max<int64_t>(sequences.capacity, call.q.shape[1]);
  if (op.block_table.present) seqlen_k = RoundUp(seqlen_k, page_size);
  INFINIOPS_TRY(ExpectSeqlenFits(seqlen_k));
  if (op.block_table.present) {
    call.block_table = context.new_indices({batch, seqlen_k / page_size});
  } else {
    for (Tensor* cache : {&call.k_cache, &call.v_cache}) ClaimAtLeast(*cache, 1, seqlen_k);
    if (op.cache_batch_idx.present || op.layer.present) {
      call.cache_batch_idx = context.new_indices({batch});
    }
    if (op.cache_leftpad.present) call.cache_leftpad = context.new_indices({batch});
  }
  call.cache_seqlens = context.new_indices({batch});
  for (Tensor* table : {&call.rotary_cos, &call.rotary_sin}) ClaimAtLeast(*table, 0, seqlen_k);
  if (sequences.new_keys == 0) call.k = call.v = {};
  call.num_splits = SafeSplits(op);
  KeepQueriesAdvancing(call, seqlen_k);

  plan = {context.new_indices({batch * sequences.queries}), CallForStore(call, seqlen_k),
          CallForLse(call, seqlen_k), call};
  return Launch<WriteSafeIndices>(
      context, batch,
      SafeKvcacheIndices{sequences, LayerOf(op.layer, op.k_cache),
                         static_cast<int>(op.k_cache.shape[-4]),
                         SafeTable::Of(op.block_table, op.k_cache, call.block_table),
                         call.cache_seqlens.as<int32_t>(), call.cache_batch_idx.as<int32_t>(),
                         call.cache_leftpad.as<int32_t>(), plan.kinds.as<int32_t>()});
}

}  // namespace infiniops::flash_attn
