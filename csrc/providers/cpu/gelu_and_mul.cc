#include "providers/cpu/gated_activation.h"

namespace infiniops::cpu {
namespace {

// The standard normal CDF. It computes the tail itself, since 1 + erf cancels for a negative x.
//
// The tail is exp(-x^2 / 2) * t * P(t), with t = 3 / (3 + |x|). P is a least-squares fit of the
// relative error, which is below 2e-7 for |x| up to 13.3. Past that, Exp gives 0.
INFINIOPS_INLINE inline Floats NormalCdf(Floats x) {
  const Floats t = 3.0f / (3.0f + Abs(x));
  Floats series = Splat(-0.023891652f);
  for (float term : {0.134809524f, -0.281471312f, 0.229919896f, -0.0604488812f, 0.122714147f,
                     0.111758105f, 0.13365984f, 0.132950351f}) {
    series = series * t + term;
  }
  const Floats tail = Exp(-0.5f * x * x) * (t * series);
  return Select(x < 0.0f, tail, 1.0f - tail);
}

}  // namespace

Status Run(const GeluAndMul& op, const Context& context) {
  return RunGated(op, context, [](Floats gate) INFINIOPS_INLINE { return gate * NormalCdf(gate); });
}

}  // namespace infiniops::cpu
