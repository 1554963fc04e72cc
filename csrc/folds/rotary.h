// RoPE with the Q and K norms before it, the cache write after it, or both.
#pragma once

#include "folds/heads.h"
#include "ops/reshape_and_cache_flash.h"

namespace infiniops {

// It writes the rotated queries, and the caches in place of the rotated keys.
struct RotaryFold : HeadSteps {
  using Main = RotaryEmbedding;

  std::optional<ReshapeAndCacheFlash> cache_write;
  // Each is [1, tokens, heads, head_size]. `q` and `k` are not yet normalised or rotated.
  Tensor q, k, q_out, k_out;

  template <class Roles>
  void Bind(Roles& roles) {
    HeadSteps::Bind(roles);
    roles.Optional("cache_write", cache_write);
  }

  bool Check() {
    if (!rotary.key.present) return false;
    q = q_out = AsTokens(rotary.query_out);
    k = k_out = AsTokens(rotary.key_out);
    return Rewind(q, k) && (!cache_write || KeysFeedCache());
  }

 private:
  // Rewind refuses a result that is not dense.
  Tensor AsTokens(const Tensor& result) const {
    return Tensor::Dense(
        result.data, result.dtype,
        {1, rotary.positions.shape.count(), rotary.ByHead(result).shape[-2], rotary.head_size});
  }

  bool KeysFeedCache() const {
    const Extent values = cache_write->value.extent();
    return SameRows(k_out, cache_write->key) && cache_write->key.shape[0] == k_out.shape[1] &&
           !values.Overlaps(q_out.extent()) && !values.Overlaps(k_out.extent());
  }
};

}  // namespace infiniops
