#include "providers/flash_attn/torch_bridge.h"

namespace infiniops::flash_attn {
namespace {

// flash::mha_fwd_kvcache. It writes the caches, const or not.
using Function = Results(at::Tensor& q, const at::Tensor& k_cache, const at::Tensor& v_cache,
                         Read& k, Read& v, Read& cache_seqlens, Read& rotary_cos, Read& rotary_sin,
                         Read& cache_batch_idx, Read& cache_leftpad, Mutable& block_table,
                         Mutable& alibi_slopes, Mutable& out, float softmax_scale, bool causal,
                         int window_left, int window_right, float softcap, bool rotary_interleaved,
                         int num_splits);

Results Call(Function* function, const FlashAttnWithKvcache& op) {
  at::Tensor q = Wrap(op.q);
  Read k = WrapIfPresent(op.k), v = WrapIfPresent(op.v), lengths = WrapIfPresent(op.cache_seqlens);
  Read cos = WrapIfPresent(op.rotary_cos), sin = WrapIfPresent(op.rotary_sin);
  Read rows = WrapIfPresent(op.cache_batch_idx), pads = WrapIfPresent(op.cache_leftpad);
  Mutable table = WrapIfPresent(op.block_table), slopes = WrapIfPresent(op.alibi_slopes);
  Mutable out = WrapIfPresent(op.out);
  const Window window(op);
  return function(q, Wrap(op.k_cache), Wrap(op.v_cache), k, v, lengths, cos, sin, rows, pads, table,
                  slopes, out, op.softmax_scale, window.causal, window.left, window.right,
                  op.softcap, op.rotary_interleaved, op.num_splits);
}

}  // namespace

template <>
LinkedFunction& FunctionOf<FlashAttnWithKvcache>() {
  static LinkedFunction function{typeid(Function)};
  return function;
}

Status Run(const FlashAttnWithKvcache& op, cudaStream_t stream) {
  return RunPlan(op, stream, Call);
}

}  // namespace infiniops::flash_attn
