// A gemm with the norms before it, the gated activation after it, or both.
#pragma once

#include <optional>
#include <type_traits>

#include "folds/norm.h"
#include "ops/gated_activation.h"
#include "ops/gemm.h"
#include "ops/quantized_gemm.h"

namespace infiniops {

// It writes the results of `norm`, and the gate's in place of the gemm's.
template <class Op>
struct ProductFold {
  using Main = Op;

  std::optional<FusedAddRmsNorm> norm;  // A plain norm has no residual.
  Op gemm;
  std::optional<GatedActivation> gate;
  std::optional<RmsNorm> branch_norm;  // Only with `norm`, whose `input` it is yet to normalise.
  bool norm_is_private = false;        // If so, a kernel need not store what the gemm reads of it.

  // For a kernel's parameters, where it has no meaning without a gate.
  Activation activation() const { return gate ? gate->activation : Activation::kSilu; }

  template <class Roles>
  void Bind(Roles& roles) {
    std::optional<RmsNorm> plain;
    roles.Optional("branch_norm", branch_norm);
    roles.Optional("add_norm", norm);
    roles.Optional("norm", plain);
    roles.Required("gemm", gemm);
    roles.Optional("gate", gate);
    norm_is_private = roles.IsPrivate("add_norm") || roles.IsPrivate("norm");
    if (plain) norm = WithoutResidual(*plain);
  }

  bool Check() {
    return (!branch_norm || (norm && ConnectBranch(*branch_norm, *norm))) &&
           (!norm || NormFeedsGemm()) && (!gate || SameRows(gemm.out, gate->input));
  }

 private:
  bool NormFeedsGemm() const {
    const Extent written[] = {norm->input_out.extent(), norm->residual_out.extent()};
    const auto overwrites = [&](const auto&... read) {
      return ((read.extent().Overlaps(written[0]) || read.extent().Overlaps(written[1])) || ...);
    };
    if (overwrites(norm->input, norm->residual, gemm.c, gemm.layer)) return false;
    if constexpr (std::is_same_v<Op, Gemm>) {
      if (gemm.trans_a || overwrites(gemm.b)) return false;
    } else if (overwrites(gemm.values, gemm.scales)) {
      return false;
    }
    // The kernels read a norm's weight in the dtype of its input.
    return !HasWiderWeight(norm->weight, norm->input) && SameRows(norm->input_out, gemm.a);
  }
};

using GemmFold = ProductFold<Gemm>;
using QuantizedGemmFold = ProductFold<QuantizedGemm>;

}  // namespace infiniops
