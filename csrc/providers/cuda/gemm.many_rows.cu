#include "providers/cuda/gemm/many_rows/dense_weights.cuh"
#include "providers/cuda/gemm/many_rows/launch.cuh"
#include "providers/cuda/gemm/many_rows/multiply.cuh"

namespace infiniops::cuda::gemm::many_rows {

Status Multiply(const GemmFold& fold, const Context& context) {
  const Gemm& op = fold.gemm;
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto launch = [&](auto weights) {
      return PlanAndLaunch<T>(fold, weights, op.a, LayerOf(op.layer, op.b),
                              EarlyReads::Of(context, op.b, op.layer), context);
    };
    return op.trans_b ? launch(DenseWeights<T, true>{}) : launch(DenseWeights<T, false>{});
  });
}

}  // namespace infiniops::cuda::gemm::many_rows
