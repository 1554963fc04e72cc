#include "providers/cuda/attention/hopper/attend.cuh"
#include "providers/cuda/attention/hopper/kernel.cuh"
#include "providers/cuda/attention/hopper/merge.cuh"
#include "providers/cuda/attention/hopper/planner.cuh"
#include "providers/cuda/attention/hopper/tensor_map.cuh"

namespace infiniops::cuda::attention::hopper {
namespace {

LoadMethod ChooseLoadMethod(const Tensor& k, const BlockTable& table) {
  if (k.dtype == DType::kFloat8E4M3) return LoadMethod::kGatherE4M3;
  if (k.dtype == DType::kFloat8E5M2) return LoadMethod::kGatherE5M2;
  if (k.empty()) return LoadMethod::kGather;  // TMA has no map for it.
  if (!table.present) return LoadMethod::kTmaPerStep;
  return table.page_size.value % kSegmentKeys ? LoadMethod::kGather : LoadMethod::kTmaPerSegment;
}

template <class T, class Shape, class Source>
Status LaunchAll(const AttendArgs& call, const Source& source, const Context& context) {
  const AttentionOperator& op = call.op;
  const TaskBounds& bounds = call.bounds;
  const int kv_heads = bounds.kv_heads, head_size = bounds.head_size;
  const int partials = call.max_splits > 1 ? bounds.partials : 0;
  const int64_t items = (bounds.tiles + partials) * kv_heads;
  INFINIOPS_TRY(ExpectCountFits("the tiles of all heads", items));
  const int blocks = std::min<int64_t>(context.device.sm_count, items);

  AttentionParams<T> params{{},
                            AttentionOutputs<T>::Of(op, kv_heads),
                            QueryRows<T>::Of(call.q, kv_heads),
                            source.sequences.table,
                            LayerOf(op.layer, call.k),
                            InBase2(op.scoring()),
                            Workspace::Of(context.workspace, bounds),
                            head_size,
                            ChooseLoadMethod(call.k, source.sequences.table)};
  for (int side = 0; side < 2; ++side) {
    const Tensor& tensor = side ? call.v : call.k;
    params.kv[side].bytes = SlotArray<char>::Of(tensor, op.layer.present);
    if (params.load_method >= LoadMethod::kGather) continue;
    const int box_keys =
        params.load_method == LoadMethod::kTmaPerStep ? Shape::kKeys : kSegmentKeys;
    INFINIOPS_TRY(
        TmaTensorOfKv(tensor, op.layer.present, box_keys).Encode(params.kv[side].map, context));
  }

  // Each half of the L2 keeps its own copy of what its SMs read.
  const float step_bytes = 2.0f * Shape::kKeys * head_size * SizeOf(call.k.dtype);
  const SourcedPlannerParams<Source> planner{
      {params.workspace, params.layer, op.mask(), params.q.group, Divisor::Of(Shape::kKeys),
       Shape::kRows, static_cast<int>(bounds.tiles), partials, call.max_splits, blocks,
       context.device.l2_bytes / 2 / step_bytes, call.early},
      source};
  INFINIOPS_TRY(Launch<PlannerKernel<Source>>(context, {1, dim3(kPlannerThreads)}, planner));
  const LaunchShape attending{blocks, dim3(Shape::kThreads), SharedMemory<Shape>::kBytes};
  INFINIOPS_TRY((Launch<AttentionKernel<T, Shape>>(context, attending, params)));
  if (partials == 0) return {};
  return Launch<MergeKernel<T>>(context, {blocks, dim3(kMergeWarps * kWarpSize)},
                                MergeParams<T>{params.outputs, params.workspace, head_size});
}

}  // namespace

template <class Source>
Status Attend(const AttendArgs& call, const Source& source, const Context& context) {
  INFINIOPS_TRY(ExpectWorkspace(context, call.bounds.WorkspaceBytes()));
  const auto launch = [&](auto type, auto, auto dim) {
    return LaunchAll<typename decltype(type)::type, AttentionShape<decltype(dim)::value>>(
        call, source, context);
  };
  return IsFloat8(call.k.dtype)
             ? DispatchAttention<true>(launch, call.q, call.k, call.v, call.op.out)
             : DispatchAttention<false>(launch, call.q, call.k, call.v, call.op.out);
}

template Status Attend(const AttendArgs&, const PackedSource&, const Context&);
template Status Attend(const AttendArgs&, const CachedSource&, const Context&);

}  // namespace infiniops::cuda::attention::hopper
