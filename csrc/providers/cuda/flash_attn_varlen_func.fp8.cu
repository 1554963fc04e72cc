#include "providers/cuda/attention/prefill.cuh"

namespace infiniops::cuda::attention {

template Status Prefill<PrefillKind::kFloat8>(const FlashAttnVarlenFunc&, const Context&);

}  // namespace infiniops::cuda::attention
