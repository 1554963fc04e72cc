#pragma once

#include "common/expect.h"
#include "common/row_norm.h"

namespace infiniops {

// out[i] = weight[input[i]], or NaN where the id is out of range. With `renormalize`, each
// row that is used first shrinks to `max_norm`, in `weight` too.
struct Embedding {
  static constexpr const char* kName = "embedding";

  Tensor out, input, weight;
  bool renormalize = false;
  float max_norm = 0, norm_type = 2;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("input", input);
    bind.Option("renormalize", renormalize);
    renormalize ? bind.InPlace("weight", weight) : bind.Input("weight", weight);
    bind.Option("max_norm", max_norm);
    bind.Option("norm_type", norm_type);
  }

  // What a row with this norm is multiplied by.
  static INFINIOPS_HOST_DEVICE float Shrinkage(float norm, float max_norm) {
    return norm > max_norm ? max_norm / (norm + 1e-7f) : 1.0f;
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectDType("input", input, DType::kInt32));
    INFINIOPS_TRY(ExpectFloats("weight", weight, 2, 2));
    return Expect("out", out, weight.dtype, input.shape.Append(weight.shape[1]));
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
