#include "providers/cuda/attention/append.cuh"
#include "providers/cuda/attention/decode.cuh"
#include "providers/cuda/attention/hopper/attend.cuh"

namespace infiniops::cuda {
namespace {

Status RunOnHopper(const FlashAttnWithKvcache& op, const KvcachePlan& plan,
                   const Context& context) {
  INFINIOPS_TRY(ExpectWorkspace(context, plan.WorkspaceBytes()));
  Tensor rotated_queries;
  if (op.rotary_cos.present) {
    rotated_queries = Tensor::Dense(context.workspace.as<char>() + plan.tasks.WorkspaceBytes(),
                                    op.q.dtype, op.q.shape);
  }
  const bool appends = op.k.present && (!op.k.empty() || rotated_queries.present);
  if (appends) {
    INFINIOPS_TRY(IsFloat8(op.k_cache.dtype)
                      ? attention::Append<true>(op, rotated_queries, context)
                      : attention::Append<false>(op, rotated_queries, context));
  }
  const attention::hopper::AttendArgs call{
      op,
      rotated_queries.present ? rotated_queries : op.q,
      op.k_cache,
      op.v_cache,
      plan.tasks,
      EarlyReads::Of(context, op.layer, op.cache_seqlens, op.cache_batch_idx, op.cache_leftpad),
      op.num_splits ? static_cast<int>(op.num_splits) : op.kMaxSplits};
  const Divisor sequence_tiles = Divisor::Of(plan.tasks.tiles / op.q.shape[0]);
  return Attend(call, attention::hopper::CachedSource{op.sequences(), sequence_tiles}, context);
}

KvcachePlan PlanOf(const FlashAttnWithKvcache& op) {
  const Shape& q = op.q.shape;
  return KvcachePlan(q[0], q[1], q[2], op.k_cache.shape[-2], q[3], op.sequences().capacity,
                     op.rotary_cos.present);
}

template <bool kIsWide>
Status DecodeAs(const FlashAttnWithKvcache& op, const AttentionFold* fold, const Context& context) {
  return IsFloat8(op.k_cache.dtype) ? attention::Decode<true, kIsWide>(op, fold, context)
                                    : attention::Decode<false, kIsWide>(op, fold, context);
}

Status Decode(const FlashAttnWithKvcache& op, const AttentionFold* fold, const Context& context) {
  const bool is_wide = PlanOf(op).decode.rows > DecodePlan::kNarrowRows || op.tree_mask.present;
  return is_wide ? DecodeAs<true>(op, fold, context) : DecodeAs<false>(op, fold, context);
}

// By itself, a wide tile is up to 12% slower than Hopper's attention, but its fold saves three
// launches. That measured as too little in these two cases. The first must not depend on the batch,
// because with one split a row's bits do not.
bool WideFoldLosesOnHopper(const FlashAttnWithKvcache& op, const DecodePlan& plan) {
  constexpr int kLargeBatch = 8;
  const bool has_best_head_size = op.q.shape[3] > 64 && op.q.shape[3] <= 128;
  return op.num_splits == 1 || (plan.rows > DecodePlan::kWideRows / 2 && !has_best_head_size &&
                                op.q.shape[0] >= kLargeBatch);
}

}  // namespace

Status Run(const FlashAttnWithKvcache& op, const Context& context) {
  const KvcachePlan plan = PlanOf(op);
  if (context.device.wgmma && plan.has_many_rows) return RunOnHopper(op, plan, context);
  return Decode(op, nullptr, context);
}

bool Takes(const AttentionFold& fold, const Device& device) {
  const KvcachePlan plan = PlanOf(fold.attention);
  if (device.wgmma && plan.has_many_rows && WideFoldLosesOnHopper(fold.attention, plan.decode)) {
    return false;
  }
  return plan.decode.rows <= DecodePlan::kWideRows &&
         attention::CanFoldHeads(fold, fold.attention.q, fold.attention.k);
}

Status Run(const AttentionFold& fold, const Context& context) {
  return Decode(fold.attention, &fold, context);
}

}  // namespace infiniops::cuda
