#pragma once

#include "common/expect.h"

namespace infiniops {

// out = alpha * op(a) @ op(b[layer]) + beta * c. All NaN if `layer` is out of range.
struct Gemm {
  static constexpr const char* kName = "gemm";

  Tensor out, a, b, c, layer;
  float alpha = 1, beta = 1;
  bool trans_a = false, trans_b = false;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("a", a);
    bind.Input("b", b);
    bind.OptionalInput("c", c);
    bind.OptionalInput("layer", layer);
    bind.Option("alpha", alpha);
    bind.Option("beta", beta);
    bind.Option("trans_a", trans_a);
    bind.Option("trans_b", trans_b);
  }

  // The three inputs with the options folded into their strides.
  Tensor activations() const { return trans_a ? a.SwapLastTwo() : a; }  // [..., depth]
  Tensor weights() const { return trans_b ? b : b.SwapLastTwo(); }      // [(layers,) width, depth]
  Tensor bias() const { return c.present ? c.BroadcastTo(out.shape) : c; }

  int64_t rows() const { return out.shape.DropLast().count(); }
  int64_t width() const { return out.shape[-1]; }
  int64_t depth() const { return weights().shape[-1]; }

  Status Validate() const {
    INFINIOPS_TRY(trans_a ? ExpectFloats("a", a, 2, 2) : ExpectFloats("a", a, 1));
    INFINIOPS_TRY(ExpectFloats("b", b, 2 + layer.present, 2 + layer.present));
    INFINIOPS_TRY(ExpectDType("b", b, a.dtype));
    INFINIOPS_TRY(Expect("layer", layer, DType::kInt32, {}));
    if (activations().shape[-1] != depth()) {
      return InvalidArgument("`a` and `b` must agree on the summed axis, got ", a.shape, " and ",
                             b.shape);
    }
    INFINIOPS_TRY(Expect("out", out, out.dtype == DType::kFloat32 ? out.dtype : a.dtype,
                         activations().shape.DropLast().Append(weights().shape[-2])));
    INFINIOPS_TRY(ExpectDType("c", c, a.dtype));
    return ExpectBroadcastable("c", c, out.shape);
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
