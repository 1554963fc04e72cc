#pragma once

#include "common/expect.h"

namespace infiniops {

// out[i] = weight[input[i]], or NaN where the id is out of range.
struct Embedding {
  static constexpr const char* kName = "embedding";

  Tensor out, input, weight;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("input", input);
    bind.Input("weight", weight);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectDType("input", input, DType::kInt32));
    INFINIOPS_TRY(ExpectFloats("weight", weight, 2, 2));
    return Expect("out", out, weight.dtype, input.shape.Append(weight.shape[1]));
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
