#include "providers/cpu/provider.h"
#include "providers/cpu/quantized_gemm/blocked.h"
#include "providers/cpu/quantized_gemm/streamed.h"

namespace infiniops::cpu {

Status Run(const QuantizedGemm& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.values).Read();
  if (layer == LayerIndex::kBad) return FillWithNan(op, context);
  const QuantizedProblem problem(op, layer);
  INFINIOPS_TRY(problem.activations.Pack(context));
  return DispatchFormat(op, [&](auto format) {
    using Format = decltype(format);
    using Streamed = StreamedQuantizedGemm<Format>;
    if (problem.rows <= Streamed::kMaxRows) return Streamed(problem).Run(context);
    return BlockedQuantizedGemm(problem).Run<Format>(context);
  });
}

}  // namespace infiniops::cpu
