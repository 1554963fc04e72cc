// The entries that call an installed FlashAttention-2. Their operands are XLA's own dense buffers.
// The library allocates from torch, so no graph may replay them.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <typeinfo>

#include "ops/all.h"

namespace infiniops::flash_attn {

// One of the library's functions. The loader finds each on its own, so this module does not name
// the library's file, and a changed function takes only its own operator away.
struct LinkedFunction {
  const std::type_info& declared;
  std::atomic<void*> address{nullptr};
};

template <class Op>
LinkedFunction& FunctionOf();
template <>
LinkedFunction& FunctionOf<FlashAttnVarlenFunc>();
template <>
LinkedFunction& FunctionOf<FlashAttnWithKvcache>();

Status Run(const FlashAttnVarlenFunc& op, cudaStream_t stream);
Status Run(const FlashAttnWithKvcache& op, cudaStream_t stream);

// Only what Binder::InPlace asks for: a whole cache, into a buffer of the same type.
Status Run(const Copy& op, cudaStream_t stream);

}  // namespace infiniops::flash_attn
