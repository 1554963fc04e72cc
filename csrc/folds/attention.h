// The Q and K norms and RoPE, in the decode attention kernel that follows them.
#pragma once

#include "folds/heads.h"
#include "ops/flash_attn_with_kvcache.h"

namespace infiniops {

// It writes only attention's results.
struct AttentionFold : HeadSteps {
  using Main = FlashAttnWithKvcache;

  FlashAttnWithKvcache attention;  // Its `q` and `k` are not yet normalised or rotated.

  template <class Roles>
  void Bind(Roles& roles) {
    HeadSteps::Bind(roles);
    roles.Required("attention", attention);
  }

  bool Check() {
    const Shape tokens = attention.q.shape.DropLast(2);
    return attention.k.present && !attention.rotary_cos.present &&
           attention.k.shape.DropLast(2) == tokens &&
           rotary.positions.shape.count() == tokens.count() && Rewind(attention.q, attention.k);
  }
};

}  // namespace infiniops
