#include "providers/cuda/gemm/streaming.cuh"

namespace infiniops::cuda {

Status Run(const Gemm& op, const Context& context) {
  if (op.trans_a || op.batched() || !op.trans_b || op.rows() > kGemmMaxRows ||
      !FitWholePackets(op.a, op.b)) {
    return InvalidArgument("the CUDA kernel takes up to ", kGemmMaxRows,
                           " rows of `a` and [out, in] weights, with `in` a multiple of 8, got ",
                           op.a.shape, " and ", op.b.shape);
  }
  INFINIOPS_TRY(ExpectCountFits("each side of `b`", std::max(op.width(), op.depth())));
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using gemm::LaunchStreaming, gemm::StreamingTile;
    // The fastest tiles on an H200, over the layers of Llama 8B and 1B. With more rows, a block
    // needs more columns to pay for reading the activations.
    if (op.rows() <= 4) return LaunchStreaming<T, StreamingTile<1, 1, 4, 4>>(op, context);
    if (op.rows() <= 8) return LaunchStreaming<T, StreamingTile<2, 2, 4, 4>>(op, context);
    return LaunchStreaming<T, StreamingTile<4, 4, 8, 2>>(op, context);
  });
}

}  // namespace infiniops::cuda
