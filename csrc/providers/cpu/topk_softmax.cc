#include <cmath>
#include <numeric>

#include "common/float_order.h"
#include "providers/cpu/provider.h"
#include "providers/cpu/scratch.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

constexpr int kEntryCost = 16;  // Ranking an entry takes far longer than reading it.

// Replaces each logit with e^(logit - largest), and returns their sum.
float Exponentiate(float* logits, int64_t size, float largest) {
  ForEachVector(size, [&](int64_t i, int count) {
    Store(logits + i, Exp(Load(logits + i, count) - largest), count);
  });
  return std::accumulate(logits, logits + size, 0.0);
}

// Overwrites `logits`.
void ChooseExperts(const TopkSoftmax& op, float* logits, int32_t* ids, float* weights) {
  const int64_t experts = op.experts(), topk = op.topk();
  const Scratch<int64_t> keys(experts);  // The best is the lowest, and its id is in the low half.
  for (int64_t id = 0; id < experts; ++id)
    keys[id] = -int64_t{ArgmaxRank(logits[id])} * (int64_t{1} << 32) + id;
  std::partial_sort(keys.get(), keys.get() + topk, keys.get() + experts);
  for (int64_t i = 0; i < topk; ++i) {
    ids[i] = keys[i] & INT32_MAX;
    weights[i] = logits[ids[i]];
  }
  const float largest = weights[0];
  float mass = Exponentiate(weights, topk, largest);
  if (!op.renormalize) mass = Exponentiate(logits, experts, largest);
  for (int64_t i = 0; i < topk; ++i) weights[i] = std::isfinite(largest) ? weights[i] / mass : kNan;
}

}  // namespace

Status Run(const TopkSoftmax& op, const Context& context) {
  return DispatchFloat(op.gating_output.dtype, [&](auto element) {
    const auto inputs = op.gating_output.rows<const decltype(element)>();
    const auto ids = op.topk_ids.rows<int32_t>();
    const auto weights = op.topk_weights.rows<float>();
    return ForEach(context, op.rows(), kEntryCost * op.experts(), [&](int64_t row) {
      const Scratch<float> logits(op.experts());
      Convert(inputs[row], op.experts(), logits.get());
      ChooseExperts(op, logits.get(), ids[row], weights[row]);
    });
  });
}

}  // namespace infiniops::cpu
