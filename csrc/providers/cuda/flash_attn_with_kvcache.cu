#include "providers/cuda/attention/decode.cuh"

namespace infiniops::cuda {

Status Run(const FlashAttnWithKvcache& op, const Context& context) {
  return IsFloat8(op.k_cache.dtype) ? attention::Decode<true>(op, context)
                                    : attention::Decode<false>(op, context);
}

}  // namespace infiniops::cuda
