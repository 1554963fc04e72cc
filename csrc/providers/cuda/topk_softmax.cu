#include "providers/cuda/experts/topk.cuh"

namespace infiniops::cuda {
namespace {

constexpr int kWarps = 4;

// The parameters of TopkKernel.
struct TopkParams {
  experts::Router router;
  Rows<const char> logits;
  Rows<float> weights;
  Rows<int32_t> ids;
  int64_t rows;
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    TopkKernel(const __grid_constant__ TopkParams params) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + WarpIndex();
  const char* const logits = params.logits[row];
  float* const weights = params.weights[row];
  int32_t* const ids = params.ids[row];
  BeginKernel();
  if (row < params.rows)
    params.router.Route(logits, weights, [&](int slot, int id) { ids[slot] = id; });
}

}  // namespace

Status Run(const TopkSoftmax& op, const Context& context) {
  LaunchShape shape{CeilDiv(op.rows(), kWarps), dim3(kWarps * kWarpSize)};
  shape.carveout = kLargestCarveout;  // That of the products on either side.
  return Launch<TopkKernel>(
      context, shape,
      TopkParams{experts::Router::Of(op), op.gating_output.rows<const char>(),
                 op.topk_weights.rows<float>(), op.topk_ids.rows<int32_t>(), op.rows()});
}

}  // namespace infiniops::cuda
