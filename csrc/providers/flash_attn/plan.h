// Turns a call with any indices into calls that FlashAttention-2 runs right, and within bounds.
//
// The library checks no index. So a kernel first writes safe ones, with `layer` folded in and no
// keys for a bad sequence, and CopyBack marks that sequence's rows afterwards. Some views claim
// more rows than they have, to get past a check or to size a buffer: no safe index reaches those.
#pragma once

#include <functional>
#include <optional>

#include "providers/cuda/provider.h"

namespace infiniops::flash_attn {

// This provider's context: the CUDA provider's, with an allocator for index arrays.
struct Context : cuda::Context {
  std::function<Tensor(const Shape&)> new_indices;  // int32, for as long as the call lasts.
};

// The arguments of one call of the library's varlen function. `cu_seqlens_k` only says where each
// sequence starts.
struct VarlenCall : FlashAttnVarlenFunc {
  Tensor key_counts;
};

// The library calls that make up one operator call, in the order that they are made. A call has no
// `out` if the library must allocate its own.
template <class Call>
struct Plan {
  Tensor kinds;               // The SequenceKind of each query token.
  std::optional<Call> store;  // For its append alone.
  std::optional<Call> lse;    // For its LSE alone.
  std::optional<Call> main;   // Absent if there is no sequence.
};

Status MakePlan(const FlashAttnVarlenFunc& op, const Context& context, Plan<VarlenCall>& plan);
Status MakePlan(const FlashAttnWithKvcache& op, const Context& context,
                Plan<FlashAttnWithKvcache>& plan);

// Fills the operator's outputs from the library's results. `out` is dense, or the operator's own.
Status CopyBack(const AttentionOperator& op, const Tensor& kinds, const void* out, const void* lse,
                const Context& context);

}  // namespace infiniops::flash_attn
