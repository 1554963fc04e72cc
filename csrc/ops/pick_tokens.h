#pragma once

#include "common/expect.h"
#include "common/random.h"

namespace infiniops {

// One row of `options`. OPTIONS in infiniops_jax/ops/pick_tokens.py has the same fields.
struct PickOptions {
  RandomKey seed;
  int32_t position;
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  int32_t mask_row, counts_row;  // One that is out of range means no mask, or no penalties.
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t first_bias, bias_count;
  int32_t top_count;
};

// One row of `biases`. Those that belong to a row of logits are sorted by token.
struct LogitBias {
  int32_t token;
  float value;
  int32_t end;  // The first position that it leaves alone.
};

// The engine's sampler. It is `sample` with every option of a request, and it reports the best
// tokens too. All options are data, so one program serves any mix. common/picking.h says how.
struct PickTokens {
  static constexpr const char* kName = "pick_tokens";
  static constexpr int kMaxTop = 20;

  Tensor token_ids, logprobs;  // [rows, 1 + kMaxTop]: a row's own token, and then its best ones.
  Tensor logits, options;
  Tensor given_ids;  // If present, these are scored, and nothing is drawn.
  Tensor masks;      // Bit t % 32 of word t / 32 allows token t.
  Tensor biases;
  // 2 for each time that a token is in the answer, and 1 more if it is in the prompt.
  Tensor counts;
  bool processed;  // Log-probabilities are those that the token was drawn with, and not raw.

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("token_ids", token_ids);
    bind.Output("logprobs", logprobs);
    bind.Input("logits", logits);
    bind.Input("options", options);
    bind.OptionalInput("given_ids", given_ids);
    bind.OptionalInput("masks", masks);
    bind.OptionalInput("biases", biases);
    bind.OptionalInPlace("counts", counts);
    bind.Option("processed", processed);
  }

  int64_t rows() const { return logits.shape[0]; }
  int64_t vocabulary() const { return logits.shape[1]; }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("logits", logits, 2, 2));
    INFINIOPS_TRY(ExpectDType("logits", logits, DType::kFloat32));
    if (vocabulary() == 0) {
      return InvalidArgument("`logits` must have a last axis that is not empty, got ",
                             logits.shape);
    }
    INFINIOPS_TRY(ExpectCountFits("the last axis of `logits`", vocabulary()));
    constexpr DType kInt = DType::kInt32;
    INFINIOPS_TRY(Expect("token_ids", token_ids, kInt, {rows(), 1 + kMaxTop}));
    INFINIOPS_TRY(Expect("logprobs", logprobs, DType::kFloat32, token_ids.shape));
    INFINIOPS_TRY(Expect("options", options, kInt, {rows(), sizeof(PickOptions) / 4}));
    INFINIOPS_TRY(Expect("given_ids", given_ids, kInt, {rows()}));
    INFINIOPS_TRY(Expect("masks", masks, kInt, {masks.shape[0], CeilDiv(vocabulary(), 32)}));
    INFINIOPS_TRY(Expect("biases", biases, kInt, {biases.shape[0], sizeof(LogitBias) / 4}));
    if (!biases.IsDense()) return InvalidArgument("`biases` must be contiguous");
    return Expect("counts", counts, kInt, {counts.shape[0], vocabulary()});
  }

  bool empty() const { return token_ids.empty(); }
};

}  // namespace infiniops
