#pragma once

#include "common/expect.h"

namespace infiniops {

// The rows of group `g` times `mat_b[g]`. Rows after the last group are zeros.
//
// A group starts where the one before it ends. It ends at `offs[g]`, but no earlier than it starts,
// and no later than the last row. So any offsets are safe.
struct GroupedMm {
  static constexpr const char* kName = "grouped_mm";

  Tensor out;    // [rows, width], in the dtype of `mat_a` or in float32.
  Tensor mat_a;  // [rows, K].
  Tensor mat_b;  // [groups, K, width], or [groups, width, K] with `trans_b`.
  Tensor offs;   // int32 [groups].
  bool trans_b = false;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("mat_a", mat_a);
    bind.Input("mat_b", mat_b);
    bind.Input("offs", offs);
    bind.Option("trans_b", trans_b);
  }

  Tensor weights() const { return trans_b ? mat_b : mat_b.SwapLastTwo(); }  // [groups, width, K]

  int64_t rows() const { return mat_a.shape[0]; }
  int64_t size_k() const { return mat_a.shape[1]; }
  int64_t groups() const { return mat_b.shape[0]; }
  int64_t width() const { return weights().shape[1]; }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("mat_a", mat_a, 2, 2));
    INFINIOPS_TRY(ExpectFloats("mat_b", mat_b, 3, 3));
    INFINIOPS_TRY(ExpectDType("mat_b", mat_b, mat_a.dtype));
    INFINIOPS_TRY(Expect("offs", offs, DType::kInt32, {groups()}));
    if (weights().shape[2] != size_k()) {
      return InvalidArgument("`mat_a` and `mat_b` must agree on the summed axis, got ", mat_a.shape,
                             " and ", mat_b.shape);
    }
    INFINIOPS_TRY(ExpectCountFits("the number of rows and groups", rows() + groups()));
    INFINIOPS_TRY(ExpectCountFits("each axis of `mat_b`", std::max(size_k(), width())));
    const DType dtype = out.dtype == DType::kFloat32 ? out.dtype : mat_a.dtype;
    return Expect("out", out, dtype, {rows(), width()});
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
