#pragma once

#include "common/expect.h"

namespace infiniops {

// The largest entries of each row's softmax, best first, and their indices.
//
// Entries are ranked by their logits, as argmax ranks them: NaN is the largest, -0 equals 0, and
// ties go to the lowest index. So a row's ids are always distinct and in range. Its weights are all
// NaN if it has a NaN, a +inf, or nothing but -inf.
struct TopkSoftmax {
  static constexpr const char* kName = "topk_softmax";

  Tensor topk_weights, topk_ids;  // float32 and int32 [..., topk].
  Tensor gating_output;           // [..., experts].
  bool renormalize = false;       // Whether the softmax is over the chosen entries alone.

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("topk_weights", topk_weights);
    bind.Output("topk_ids", topk_ids);
    bind.Input("gating_output", gating_output);
    bind.Option("renormalize", renormalize);
  }

  int64_t rows() const { return gating_output.shape.DropLast().count(); }
  int64_t experts() const { return gating_output.shape[-1]; }
  int64_t topk() const { return topk_ids.shape[-1]; }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("gating_output", gating_output, 1));
    INFINIOPS_TRY(ExpectRank("topk_ids", topk_ids, gating_output.rank(), gating_output.rank()));
    INFINIOPS_TRY(ExpectCountFits("the number of experts", experts()));
    if (topk() > experts()) {
      return InvalidArgument("`topk` must be at most the ", experts(), " experts, got ", topk());
    }
    const Shape shape = gating_output.shape.DropLast().Append(topk());
    INFINIOPS_TRY(Expect("topk_weights", topk_weights, DType::kFloat32, shape));
    return Expect("topk_ids", topk_ids, DType::kInt32, shape);
  }

  bool empty() const { return topk_ids.empty(); }
};

}  // namespace infiniops
