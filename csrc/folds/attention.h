// Fuses the Q and K norms and RoPE into the decode attention kernel that follows them. gemm.h says
// what a fold may rely on.
#pragma once

#include <optional>

#include "ops/flash_attn_with_kvcache.h"
#include "ops/rms_norm.h"
#include "ops/rotary_embedding.h"

namespace infiniops {

// The operators of one such fused kernel. It writes only attention's results.
struct AttentionFold {
  using Main = FlashAttnWithKvcache;

  FlashAttnWithKvcache attention;  // Its `q` and `k` are not yet normalised or rotated.
  RotaryEmbedding rotary;
  std::optional<RmsNorm> q_norm, k_norm;

  template <class Steps>
  static std::optional<AttentionFold> Match(Steps& steps) {
    const RmsNorm* norms[] = {steps.template Take<RmsNorm>(), steps.template Take<RmsNorm>()};
    const auto* rotary = steps.template Take<RotaryEmbedding>();
    const auto* attention = steps.template Take<FlashAttnWithKvcache>();
    if (!rotary || !attention || !rotary->key.present || !attention->k.present) return {};
    const Shape tokens = attention->q.shape.DropLast(2);
    if (attention->rotary_cos.present || attention->k.shape.DropLast(2) != tokens ||
        rotary->positions.shape.count() != tokens.count()) {
      return {};
    }
    AttentionFold fold{*attention, *rotary};
    Tensor &q = fold.attention.q, &k = fold.attention.k;
    if (!Undo(rotary->ByHead(rotary->query), rotary->ByHead(rotary->query_out), q) ||
        !Undo(rotary->ByHead(rotary->key), rotary->ByHead(rotary->key_out), k)) {
      return {};
    }
    for (const RmsNorm* norm : norms) {
      if (!norm) continue;
      // The kernel reads a norm's weight in the dtype of its input.
      if (HasWiderWeight(norm->weight, norm->input)) return {};
      if (!fold.q_norm && Undo(norm->input, norm->out, q)) {
        fold.q_norm = *norm;
      } else if (!fold.k_norm && Undo(norm->input, norm->out, k)) {
        fold.k_norm = *norm;
      } else {
        return {};
      }
    }
    return fold;
  }

 private:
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
