#pragma once

#include "ops/product.h"

namespace infiniops {

// The product is op(a) @ op(b[layer]).
// `b` is one matrix for all of `a`, or has the axes that `a` has before its last two.
struct Gemm : Product {
  static constexpr const char* kName = "gemm";

  Tensor b;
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

  // The two factors with the options folded into their strides.
  Tensor activations() const { return trans_a ? a.SwapLastTwo() : a; }  // [..., K]
  Tensor weights() const { return trans_b ? b : b.SwapLastTwo(); }      // [..., width, K]

  bool batched() const { return b.rank() > layer.present + 2; }
  int64_t matrices() const {
    return batched() ? a.shape.DropLast(2).count() : 1;
  }  // In a layer of `b`.
  int64_t size_k() const { return weights().shape[-1]; }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("a", a, 1 + trans_a));
    INFINIOPS_TRY(ExpectFloats("b", b, 2 + layer.present));
    if (batched() &&
        (b.rank() != layer.present + a.rank() ||
         !std::equal(a.shape.sizes, a.shape.sizes + a.rank() - 2, b.shape.sizes + layer.present))) {
      return InvalidArgument("`a` and `b` must agree on the batch axes, got ", a.shape, " and ",
                             b.shape);
    }
    INFINIOPS_TRY(ExpectDType("b", b, a.dtype));
    INFINIOPS_TRY(Expect("layer", layer, DType::kInt32, {}));
    if (activations().shape[-1] != size_k()) {
      return InvalidArgument("`a` and `b` must agree on the summed axis, got ", a.shape, " and ",
                             b.shape);
    }
    return ExpectResult(activations().shape.DropLast().Append(weights().shape[-2]));
  }
};

}  // namespace infiniops
