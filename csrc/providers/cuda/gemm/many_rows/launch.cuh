// Plans and launches the many-row gemm, for any format of weights.
#pragma once

#include "providers/cuda/gemm/hopper/tensor_maps.cuh"
#include "providers/cuda/gemm/many_rows/kernel.cuh"
#include "providers/cuda/gemm/many_rows/planner.cuh"

namespace infiniops::cuda::gemm::many_rows {

// `activations` are those of the fold, or a rounded copy.
template <class T, class Weights, class Op>
Status PlanAndLaunch(const ProductFold<Op>& fold, Weights weights, const Tensor& activations,
                     LayerIndex layer, EarlyReads early, const Context& context) {
  using Params = ManyRowsParams<Weights, StagedOutput<T>>;
  const Op& op = fold.gemm;
  const bool gated = fold.gate.has_value();
  const Schedule schedule =
      Planner<Weights>(op.rows(), op.width() >> gated, op.size_k(), gated, context.device).Best();
  INFINIOPS_TRY(ExpectWorkspace(context, ManyRowsWorkspace::BytesForTiles(schedule.tile_rows)));
  INFINIOPS_TRY(weights.Describe(op, schedule, context));
  Params params{weights,
                {},
                schedule,
                SharedLayout::Of(schedule.tile_rows, weights, context.device),
                {context.workspace.as<char>(), schedule.tile_rows / kGroupRows},
                StagedOutput<T>::Of(fold),
                layer,
                early};
  INFINIOPS_TRY(
      TmaTensorOfActivations(activations, schedule.tile_rows >> schedule.shares_activations())
          .Encode(params.activations, context));
  LaunchShape shape{schedule.clusters * kPairBlocks, dim3(kThreads), params.layout.bytes()};
  shape.cluster_blocks = kPairBlocks;
  return Launch<ManyRowsKernel<Params>>(context, shape, params);
}

}  // namespace infiniops::cuda::gemm::many_rows
