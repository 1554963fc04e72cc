// A gemm with the norm before it, the gated activation after it, or both, for one kernel.
//
// Each fold has a Match, which takes operators from the steps of a run while they fit. The lowering
// offers only steps whose results share no memory with each other or with their arguments, and
// leaves a value out of a fold's results only if nothing else reads it.
#pragma once

#include <optional>

#include "ops/fused_add_rms_norm.h"
#include "ops/gelu_and_mul.h"
#include "ops/gelu_tanh_and_mul.h"
#include "ops/gemm.h"
#include "ops/rms_norm.h"
#include "ops/silu_and_mul.h"

namespace infiniops {

// The operators of one fold. It writes the norm's results, and the gate's in place of the gemm's.
struct GemmFold {
  using Main = Gemm;

  std::optional<FusedAddRmsNorm> norm;  // A plain norm has no residual.
  Gemm gemm;
  std::optional<GatedActivation> gate;

  // For a kernel's parameters, where it has no meaning without a gate.
  Activation activation() const { return gate ? gate->activation : Activation::kSilu; }

  template <class Steps>
  static std::optional<GemmFold> Match(Steps& steps) {
    GemmFold fold;
    if (const auto* plain = steps.template Take<RmsNorm>()) {
      fold.norm = {plain->input, {}, plain->weight, plain->out, {}, plain->epsilon};
    } else if (const auto* fused = steps.template Take<FusedAddRmsNorm>()) {
      fold.norm = *fused;
    }
    // The kernels read a norm's weight in the dtype of its input.
    if (fold.norm && HasWiderWeight(fold.norm->weight, fold.norm->input)) return {};
    const auto* gemm = steps.template Take<Gemm>();
    if (!gemm) return {};
    fold.gemm = *gemm;
    const GatedActivation* gate = steps.template Take<SiluAndMul>();
    if (!gate) gate = steps.template Take<GeluAndMul>();
    if (!gate) gate = steps.template Take<GeluTanhAndMul>();
    if (gate) fold.gate = *gate;
    const bool joins = (!fold.norm || fold.NormFeedsGemm()) &&
                       (!fold.gate || SameRows(gemm->out, fold.gate->input));
    if (!joins || !(fold.norm || fold.gate)) return {};
    return fold;
  }

 private:
  bool NormFeedsGemm() const {
    const Extent written[] = {norm->input_out.extent(), norm->residual_out.extent()};
    for (const Tensor* read : {&norm->input, &norm->residual, &gemm.b, &gemm.c, &gemm.layer}) {
      if (read->extent().Overlaps(written[0]) || read->extent().Overlaps(written[1])) return false;
    }
    return !gemm.trans_a && SameRows(norm->input_out, gemm.a);
  }
};

}  // namespace infiniops
