// What silu_and_mul and the GELU operators have in common.
#pragma once

#include "common/expect.h"

namespace infiniops {

enum class Activation { kSilu, kGelu, kGeluTanh };

// out = activation(gate) * up, the two halves of the last axis of `input`.
struct GatedActivation {
  Activation activation;
  Tensor out = {}, input = {};

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("input", input);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("input", input, 1));
    if (input.shape[-1] % 2) {
      return InvalidArgument("`input` must have an even last axis, got ", input.shape);
    }
    return Expect("out", out, input.dtype, input.shape.DropLast().Append(input.shape[-1] / 2));
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
