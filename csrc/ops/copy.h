#pragma once

#include "common/expect.h"

namespace infiniops {

// out = src, broadcast. It converts among float32, float16 and bfloat16.
struct Copy {
  static constexpr const char* kName = "copy";

  Tensor src, out;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Input("src", src);
    bind.InPlace("out", out);
  }

  struct Views {
    Tensor from, to;
  };

  // Both sides in one shape, whose last axis is contiguous in both and as long as it can be.
  Views views() const {
    Tensor from = src.BroadcastTo(out.shape), to = out;
    int64_t run = 1;
    for (; to.rank() > 0; --from.shape.rank, --to.shape.rank) {
      if (to.shape[-1] > 1 && (from.stride(-1) != run || to.stride(-1) != run)) break;
      run *= to.shape[-1];
    }
    return {from.AppendAxis().SliceLast(0, run), to.AppendAxis().SliceLast(0, run)};
  }

  Status Validate() const {
    if (!IsFloat(src.dtype) || !IsFloat(out.dtype))
      INFINIOPS_TRY(ExpectDType("src", src, out.dtype));
    return ExpectBroadcastable("src", src, out.shape);
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
