#include "providers/cuda/attention/decode.cuh"

namespace infiniops::cuda::attention {

template Status Decode</*fp8=*/false, /*wide=*/true>(const FlashAttnWithKvcache&,
                                                     const AttentionFold*, const Context&);

}  // namespace infiniops::cuda::attention
