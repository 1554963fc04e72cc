#include "providers/flash_attn/torch_bridge.h"

namespace infiniops::flash_attn {
namespace {

// flash::mha_varlen_fwd.
using Function = Results(at::Tensor& q, const at::Tensor& k, const at::Tensor& v, Mutable& out,
                         const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k,
                         Mutable& seqused_k, Read& leftpad_k, Mutable& block_table,
                         Mutable& alibi_slopes, int max_seqlen_q, int max_seqlen_k, float dropout_p,
                         float softmax_scale, bool zero_tensors, bool causal, int window_left,
                         int window_right, float softcap, bool return_softmax,
                         std::optional<at::Generator> generator);

Results Call(Function* function, const VarlenCall& op) {
  at::Tensor q = Wrap(op.q);
  Mutable out = WrapIfPresent(op.out), key_counts = Wrap(op.key_counts);
  Mutable table = WrapIfPresent(op.block_table), slopes = WrapIfPresent(op.alibi_slopes);
  Read pads;
  const Window window(op);
  return function(q, Wrap(op.k), Wrap(op.v), out, Wrap(op.cu_seqlens_q), Wrap(op.cu_seqlens_k),
                  key_counts, pads, table, slopes, op.max_seqlen_q, op.max_seqlen_k,
                  /*dropout_p=*/0, op.softmax_scale, /*zero_tensors=*/false, window.causal,
                  window.left, window.right, op.softcap, /*return_softmax=*/false, std::nullopt);
}

}  // namespace

template <>
LinkedFunction& FunctionOf<FlashAttnVarlenFunc>() {
  static LinkedFunction function{typeid(Function)};
  return function;
}

Status Run(const FlashAttnVarlenFunc& op, cudaStream_t stream) { return RunPlan(op, stream, Call); }

}  // namespace infiniops::flash_attn
