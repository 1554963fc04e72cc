#include "providers/cuda/gemm/many_rows/launch.cuh"
#include "providers/cuda/gemm/many_rows/multiply.cuh"
#include "providers/cuda/gemm/quantized/decoded_weights.cuh"

namespace infiniops::cuda::gemm::many_rows {

Status MultiplyDecoded(const QuantizedGemmFold& fold, const Context& context) {
  const QuantizedGemm& op = fold.gemm;
  return quantized::DispatchDecoder(op, [&](auto decoder, auto is_fine) {
    using Decode = typename decltype(decoder)::type;
    return PlanAndLaunch<typename Decode::T>(
        fold, quantized::DecodedWeights<Decode, decltype(is_fine)::value>{}, op.a,
        LayerOf(op.layer, op.values), quantized::EarlyReadsOf(fold, context), context);
  });
}

}  // namespace infiniops::cuda::gemm::many_rows
