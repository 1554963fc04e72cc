#include "providers/cuda/attention/decode.cuh"

namespace infiniops::cuda {
namespace {

// 96 KB at every head size: two blocks on a Hopper multiprocessor, one where there is only 99 KB.
template <int kDim>
using Tile = attention::DecodeTile<kDim, /*warps=*/512 / kDim, /*stages=*/3>;

}  // namespace

Status Run(const FlashAttnWithKvcache& op, const Context& context) {
  const auto launch = [&](auto type, auto dim) {
    using Chosen = Tile<decltype(dim)::value>;
    static_assert(Chosen::kSharedBytes <= kPortableSharedBytes);
    return attention::LaunchDecode<typename decltype(type)::type, Chosen>(op, context);
  };
  return attention::DispatchAttention(launch, op.q, op.k_cache, op.v_cache, op.out, op.k, op.v);
}

}  // namespace infiniops::cuda
