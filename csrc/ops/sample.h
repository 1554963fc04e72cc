#pragma once

#include "common/expect.h"

namespace infiniops {

// Draws one token from each row of logits. common/sampling.h says how.
struct Sample {
  static constexpr const char* kName = "sample";
  // Tokens are drawn a chunk at a time, so another size would give a key another token.
  static constexpr int kChunk = 256;

  Tensor token_ids, logprobs, logits, key, temperature, top_k, top_p;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("token_ids", token_ids);
    bind.Output("logprobs", logprobs);
    bind.Input("logits", logits);
    bind.Input("key", key);
    bind.Input("temperature", temperature);
    bind.Input("top_k", top_k);
    bind.Input("top_p", top_p);
  }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("logits", logits, 1));
    if (logits.shape[-1] == 0) {
      return InvalidArgument("`logits` must have a last axis that is not empty, got ",
                             logits.shape);
    }
    INFINIOPS_TRY(ExpectCountFits("the last axis of `logits`", logits.shape[-1]));
    const Shape rows = logits.shape.DropLast();
    const DType index = token_ids.dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
    INFINIOPS_TRY(Expect("token_ids", token_ids, index, rows));
    INFINIOPS_TRY(Expect("logprobs", logprobs, DType::kFloat32, rows));
    INFINIOPS_TRY(Expect("key", key, DType::kBytes4, rows.Append(2)));
    INFINIOPS_TRY(ExpectDType("temperature", temperature, DType::kFloat32));
    INFINIOPS_TRY(ExpectBroadcastable("temperature", temperature, rows));
    INFINIOPS_TRY(ExpectDType("top_k", top_k, DType::kInt32));
    INFINIOPS_TRY(ExpectBroadcastable("top_k", top_k, rows));
    INFINIOPS_TRY(ExpectDType("top_p", top_p, DType::kFloat32));
    return ExpectBroadcastable("top_p", top_p, rows);
  }

  bool empty() const { return token_ids.empty(); }
};

}  // namespace infiniops
