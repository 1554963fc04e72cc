#pragma once

#include "common/expect.h"

namespace infiniops {

// out = silu(gate) * up, the two halves of the last axis of `input`.
struct SiluAndMul {
  static constexpr const char* kName = "silu_and_mul";

  Tensor out, input;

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
