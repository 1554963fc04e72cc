#include "providers/cuda/gemm/many_rows/launch.cuh"
#include "providers/cuda/gemm/many_rows/multiply.cuh"
#include "providers/cuda/gemm/quantized/float8_weights.cuh"
#include "providers/cuda/gemm/quantized/round_rows.cuh"

namespace infiniops::cuda::gemm::many_rows {

bool RoundingTakesNorms(const QuantizedGemmFold& fold) {
  return !fold.branch_norm && fold.gemm.size_k() <= quantized::kRoundMaxThreads * quantized::kSpanK;
}

Status MultiplyRounded(const QuantizedGemmFold& fold, const Context& context) {
  const QuantizedGemm& op = fold.gemm;
  const QuantizedWorkspace parts(op.rows(), op.size_k(), true);
  INFINIOPS_TRY(ExpectWorkspace(context, parts.bytes));
  char* const workspace = context.workspace.as<char>();
  float* const row_scales = reinterpret_cast<float*>(workspace + parts.scales_at);
  const Tensor rounded =
      Tensor::Dense(workspace + parts.rounded_at, DType::kFloat8E4M3, {op.rows(), op.size_k()});
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    INFINIOPS_TRY(quantized::RoundRows<T>(fold, rounded, row_scales, context));
    const auto launch = [&](auto weights) {
      weights.row_scales = row_scales;
      return PlanAndLaunch<T>(fold, weights, rounded, LayerOf(op.layer, op.values),
                              quantized::EarlyReadsOf(fold, context), context);
    };
    return op.groups() == 1 ? launch(quantized::Float8Weights{})
                            : launch(quantized::BlockFloat8Weights{});
  });
}

}  // namespace infiniops::cuda::gemm::many_rows
