#include "providers/cuda/attention/hopper/attend.cuh"
#include "providers/cuda/attention/prefill.cuh"

namespace infiniops::cuda {

Status Run(const FlashAttnVarlenFunc& op, const Context& context) {
  if (context.device.wgmma) return attention::hopper::Attend(op, context);
  using attention::Prefill, attention::PrefillKind;
  if (IsFloat8(op.k.dtype)) return Prefill<PrefillKind::kFloat8>(op, context);
  if (op.softcap != 0 || op.alibi_slopes.present || op.mask().left != AttentionMask::kNoLimit) {
    return Prefill<PrefillKind::kOptions>(op, context);
  }
  return Prefill<PrefillKind::kPlain>(op, context);
}

}  // namespace infiniops::cuda
