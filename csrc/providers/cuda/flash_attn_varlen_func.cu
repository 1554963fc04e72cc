#include "providers/cuda/attention/prefill.cuh"

namespace infiniops::cuda {
namespace {

// Two row tiles a warp halve its reads of K and V from shared memory. At head size 128 they take
// 128 registers of output and 64 of scores, out of 255; at 256 the output of one tile takes 128.
template <int kDim>
using Tile = attention::PrefillTile<kDim, /*warps=*/4, /*row tiles=*/kDim <= 128 ? 2 : 1,
                                    /*keys=*/kDim <= 128 ? 64 : 32, /*blocks=*/2>;

}  // namespace

Status Run(const FlashAttnVarlenFunc& op, const Context& context) {
  const auto launch = [&](auto type, auto dim) {
    using Chosen = Tile<decltype(dim)::value>;
    static_assert(Chosen::kSharedBytes <= kPortableSharedBytes);
    return attention::LaunchPrefill<typename decltype(type)::type, Chosen>(op, context);
  };
  return attention::DispatchAttention(launch, op.q, op.k, op.v, op.out);
}

}  // namespace infiniops::cuda
