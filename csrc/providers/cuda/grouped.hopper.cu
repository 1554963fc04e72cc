#include "providers/cuda/gemm/many_rows/dense_weights.cuh"
#include "providers/cuda/grouped/hopper.cuh"

namespace infiniops::cuda::grouped {

Status MultiplyOnHopper(const Grouped<Gemm>& product, const Context& context) {
  const Gemm& op = product.fold.gemm;
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using gemm::many_rows::DenseWeights, hopper::LaunchGrouped;
    const LayerIndex layer = LayerOf(op.layer, op.b);
    return op.trans_b ? LaunchGrouped<T, DenseWeights<T, true>>(product, layer, context)
                      : LaunchGrouped<T, DenseWeights<T, false>>(product, layer, context);
  });
}

}  // namespace infiniops::cuda::grouped
