// What the two attention operators run.
#pragma once

#include <vector>

#include "ops/attention.h"
#include "providers/cpu/parallel.h"

namespace infiniops::cpu {

// One sequence, as both attention operators describe it.
struct AttentionSequence {
  SequenceKind kind;
  int index, queries, keys;
  SequenceSlots slots;
  int first_token;  // In `q` and `out`, if they have no batch axis.
};

// `q` is [(batch,) tokens, heads, head_size].
Status Attend(const AttentionOperator& op, const Tensor& q, const Tensor& k, const Tensor& v,
              const std::vector<AttentionSequence>& sequences, const Context& context);

}  // namespace infiniops::cpu
