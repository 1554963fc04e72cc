#include "providers/cpu/gemm/blocked.h"
#include "providers/cpu/gemm/in_out.h"
#include "providers/cpu/gemm/streamed.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const Gemm& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.b).Read();
  if (layer == LayerIndex::kBad) return FillWithNan(op, context);
  return DispatchFloat(op.a.dtype, [&](auto element) {
    using T = decltype(element);
    const GemmProblem<T> problem(op, layer);
    if (!op.trans_b) return InOutGemm<T>(problem).Run(context);
    if (problem.rows <= StreamedGemm<T>::kMaxRows) return StreamedGemm<T>(problem).Run(context);
    return BlockedGemm<T>(problem).Run(context);
  });
}

}  // namespace infiniops::cpu
