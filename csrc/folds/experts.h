// topk_softmax, and the fused_experts that it routes.
#pragma once

#include "ops/fused_experts.h"
#include "ops/topk_softmax.h"

namespace infiniops {

// It writes the results of both.
struct ExpertsFold {
  using Main = FusedExperts;

  TopkSoftmax router;
  FusedExperts experts;

  template <class Roles>
  void Bind(Roles& roles) {
    roles.Required("router", router);
    roles.Required("experts", experts);
  }

  bool Check() {
    return router.gating_output.rank() == 2 && SameRows(router.topk_ids, experts.topk_ids);
  }
};

}  // namespace infiniops
