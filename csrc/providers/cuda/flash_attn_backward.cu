// Attention's backward pass is four kernels: the planner, one that prepares the rows, one that
// takes the planner's items, and one that rounds the sums. attention/backward/plan.cuh explains the
// terms.
#include "providers/cuda/attention/backward/planner.cuh"
#include "providers/cuda/attention/backward/rows.cuh"
#include "providers/cuda/attention/operands.cuh"
#include "providers/cuda/attention/scores.cuh"

namespace infiniops::cuda {
namespace attention::backward {
namespace {

template <class T>
Call<T> CallOf(const FlashAttnBackward& op, const WorkspaceLayout& layout, const Context& context) {
  const FlashAttnVarlenFunc& forward = op.forward;
  const int kv_heads = forward.k.shape[1], head_size = forward.q.shape[2];
  const TileSizes tiles =
      context.device.wgmma ? HopperTiles(head_size) : TiledTiles(head_size, context.device);
  const auto part = [&](auto type, int64_t at) {
    return reinterpret_cast<typename decltype(type)::type*>(context.workspace.as<char>() + at);
  };
  const auto input = [](const Tensor& tensor) { return SlotArray<const T>::Of(tensor, false); };
  const auto gradient = [&](const Tensor& result, int64_t sums, int64_t turns, float scale) {
    return Gradient<T>{
        SlotArray<T>::Of(result, false),
        {part(Type<float>{}, sums), op.deterministic ? part(Type<int>{}, turns) : nullptr,
         static_cast<int>(result.shape[0]), CeilDiv(head_size, kChunkChannels)},
        scale,
        head_size};
  };
  return {{part(Type<PlanHeader>{}, 0), part(Type<PlanEntry>{}, layout.entries),
           part(Type<int>{}, layout.splits), InBase2(forward.scoring()),
           Divisor::Of(forward.q.shape[1] / kv_heads), Divisor::Of(tiles.keys),
           Divisor::Of(tiles.rows), kv_heads, op.deterministic},
          input(forward.q),
          input(forward.k),
          input(forward.v),
          input(op.dout),
          gradient(op.dq, layout.dq, layout.query_turns, forward.softmax_scale),
          gradient(op.dk, layout.dk, layout.key_turns, forward.softmax_scale),
          gradient(op.dv, layout.dv, layout.key_turns, 1),
          part(Type<float>{}, layout.lses),
          part(Type<float>{}, layout.deltas)};
}

template <class T>
Status LaunchAll(const FlashAttnBackward& op, const Call<T>& call, const Context& context) {
  const FlashAttnVarlenFunc& forward = op.forward;
  const auto warps = [](const Tensor& rows) {
    return CeilDiv(rows.shape[0], kWarpRows) * rows.shape[1];
  };
  const PackedSequences sequences = forward.sequences();
  const RowsParams<T> rows{call,
                           sequences,
                           SlotArray<const T>::Of(forward.out, false),
                           forward.lse.as<const float>(),
                           op.dlse.as<const float>(),
                           forward.lse.stride(0),
                           op.dlse.stride(0),
                           Divisor::Of(op.dq.shape[1]),
                           Divisor::Of(call.plan.kv_heads),
                           static_cast<int>(warps(op.dq))};
  const LaunchShape all_rows{CeilDiv(warps(op.dq) + warps(op.dk), kRowWarps),
                             dim3(kRowWarps * kWarpSize)};
  INFINIOPS_TRY(
      Launch<BackwardPlannerKernel>(context, {1, dim3(kPlannerThreads)},
                                    PlannerParams{call.plan, sequences, context.device.sm_count}));
  if (!op.dq.empty() && !op.dk.empty()) {
    INFINIOPS_TRY(Launch<BackwardPrepareKernel<T>>(context, all_rows, rows));
    INFINIOPS_TRY(context.device.wgmma ? LaunchHopper(call, context) : LaunchTiled(call, context));
  }
  return Launch<BackwardFinishKernel<T>>(context, all_rows, rows);
}

}  // namespace
}  // namespace attention::backward

Status Run(const FlashAttnBackward& op, const Context& context) {
  using namespace attention::backward;
  const FlashAttnVarlenFunc& forward = op.forward;
  if (!FitWholePackets(forward.q, forward.k, forward.v, forward.out, op.dout, op.dq, op.dk,
                       op.dv)) {
    return attention::BadHeadSize(forward.q);
  }
  const Shape &q = op.dq.shape, &k = op.dk.shape;
  INFINIOPS_TRY(ExpectCountFits("the tokens of `k` times its heads", k[0] * k[1]));
  const WorkspaceLayout layout(forward.batch(), q[0], q[1], k[0], k[1], q[2], op.deterministic);
  INFINIOPS_TRY(ExpectWorkspace(context, layout.bytes));
  return DispatchHalf(op.dq.dtype, [&](auto type) {
    return LaunchAll(op, CallOf<typename decltype(type)::type>(op, layout, context), context);
  });
}

}  // namespace infiniops::cuda
