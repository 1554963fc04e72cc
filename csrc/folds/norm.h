// The norm at the end of a residual branch, and the fused_add_rms_norm that adds its result.
#pragma once

#include <utility>

#include "ops/fused_add_rms_norm.h"

namespace infiniops {

// Whether `norm` adds the result of `branch_norm`. If so, it then has the branch's input as its own
// `input`, and the other term as its `residual`.
inline bool ConnectBranch(const RmsNorm& branch_norm, FusedAddRmsNorm& norm) {
  if (SameRows(branch_norm.out, norm.residual)) std::swap(norm.input, norm.residual);
  if (!norm.residual.present || !SameRows(branch_norm.out, norm.input) ||
      HasWiderWeight(branch_norm.weight, branch_norm.input)) {
    return false;
  }
  norm.input = branch_norm.input;
  return true;
}

// It writes only the results of `norm`.
struct NormFold {
  using Main = FusedAddRmsNorm;

  RmsNorm branch_norm;
  FusedAddRmsNorm norm;

  template <class Roles>
  void Bind(Roles& roles) {
    roles.Required("branch_norm", branch_norm);
    roles.Required("add_norm", norm);
  }

  bool Check() {
    return !HasWiderWeight(norm.weight, norm.input) && ConnectBranch(branch_norm, norm);
  }
};

}  // namespace infiniops
