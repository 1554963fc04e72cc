#include "providers/cuda/gemm/streaming.cuh"
#include "providers/cuda/gemm/tiled.cuh"

namespace infiniops::cuda {

Status Run(const Gemm& op, const Context& context) {
  if (op.trans_a || op.batched() || !FitWholePackets(op.a, op.b)) {
    return InvalidArgument(
        "the CUDA kernels take no `trans_a` and no batch, and last axes that are a multiple of 8, "
        "got ",
        op.a.shape, " and ", op.b.shape);
  }
  INFINIOPS_TRY(
      ExpectCountFits("each side of the product", std::max({op.rows(), op.width(), op.depth()})));
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using gemm::LaunchStreaming, gemm::LaunchTiled, gemm::StreamingTile;
    if (op.rows() > 32) return LaunchTiled<T, 4>(op, context);
    if (op.rows() > kGemmMaxRows) return LaunchTiled<T, 2>(op, context);
    if (!op.trans_b) return LaunchTiled<T, 1>(op, context);
    // The fastest tiles on an H200, over the layers of Llama 8B and 1B. With more rows, a block
    // needs more columns to pay for reading the activations.
    if (op.rows() <= 4) return LaunchStreaming<T, StreamingTile<1, 1, 4, 4>>(op, context);
    if (op.rows() <= 8) return LaunchStreaming<T, StreamingTile<2, 2, 4, 4>>(op, context);
    return LaunchStreaming<T, StreamingTile<4, 4, 8, 2>>(op, context);
  });
}

}  // namespace infiniops::cuda
