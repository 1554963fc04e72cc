// The Q and K norms and RoPE, which two folds begin with.
#pragma once

#include <optional>

#include "ops/rms_norm.h"
#include "ops/rotary_embedding.h"

namespace infiniops {

// The operators that prepare the heads of Q and K for attention.
struct HeadSteps {
  RotaryEmbedding rotary;
  std::optional<RmsNorm> q_norm, k_norm;

  template <class Roles>
  void Bind(Roles& roles) {
    roles.Optional("q_norm", q_norm);
    roles.Optional("k_norm", k_norm);
    roles.Required("rotary", rotary);
  }

  // If `q` and `k`, [batch, tokens, heads, head_size], are the results of these operators, points
  // them at the inputs instead.
  bool Rewind(Tensor& q, Tensor& k) const {
    return rotary.key.present && Rewind(q_norm, rotary.query, rotary.query_out, q) &&
           Rewind(k_norm, rotary.key, rotary.key_out, k);
  }

 private:
  bool Rewind(const std::optional<RmsNorm>& norm, const Tensor& before, const Tensor& rotated,
              Tensor& heads) const {
    if (!Undo(rotary.ByHead(before), rotary.ByHead(rotated), heads)) return false;
    // The kernels read a norm's weight in the dtype of its input.
    return !norm ||
           (!HasWiderWeight(norm->weight, norm->input) && Undo(norm->input, norm->out, heads));
  }

  // If `heads` is an operator's result `out`, points it at that operator's `input` instead. It
  // keeps its shape.
  static bool Undo(const Tensor& input, const Tensor& out, Tensor& heads) {
    if (input.rank() < 2 || input.shape[-2] != heads.shape[-2] || !SameRows(out, heads))
      return false;
    const Rows<char> tokens = input.rows<char>(2);
    if (tokens.levels > 1) return false;
    heads.data = input.data;
    heads.strides[2] = input.stride(-2);
    heads.strides[1] = tokens.strides[0] / SizeOf(input.dtype);
    heads.strides[0] = heads.shape[1] * heads.strides[1];
    return true;
  }
};

}  // namespace infiniops
