// What the matrix products have in common, whatever the format of their weights.
#pragma once

#include "common/expect.h"

namespace infiniops {

// out = alpha * (a times the weights of `layer`) + beta * c. All NaN if `layer` is out of range.
struct Product {
  Tensor out, a, c, layer;
  float alpha = 1, beta = 1;

  Tensor bias() const { return c.present ? c.BroadcastTo(out.shape) : c; }

  int64_t rows() const { return out.shape.DropLast().count(); }
  int64_t width() const { return out.shape[-1]; }

  bool empty() const { return out.empty(); }

 protected:
  Status ExpectResult(const Shape& shape) const {
    INFINIOPS_TRY(Expect("out", out, out.dtype == DType::kFloat32 ? out.dtype : a.dtype, shape));
    INFINIOPS_TRY(ExpectDType("c", c, a.dtype));
    return ExpectBroadcastable("c", c, out.shape);
  }
};

}  // namespace infiniops
