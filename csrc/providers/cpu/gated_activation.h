// The loop of silu_and_mul and the GELU operators.
#pragma once

#include "providers/cpu/provider.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

// `activation` maps a vector of gates to a vector.
template <class Activation>
Status RunGated(const GatedActivation& op, const Context& context, Activation activation) {
  return DispatchFloat(op.out.dtype, [&](auto element) {
    using T = decltype(element);
    const auto outs = op.out.rows<T>();
    const auto inputs = op.input.rows<const T>();
    const int64_t half = op.out.shape[-1];
    return ForEach(context, op.out.shape.DropLast().count(), 2 * half, [&](int64_t row) {
      const T* input = inputs[row];
      T* out = outs[row];
      ForEachVector(half, [&](int64_t i, int count) {
        const Floats gate = Load(input + i, count);
        Store(out + i, activation(gate) * Load(input + half + i, count), count);
      });
    });
  });
}

}  // namespace infiniops::cpu
