// The norm of one row, for rms_norm and fused_add_rms_norm.
#pragma once

#include <cmath>

#include "ops/rms_norm.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

template <class T, class W>
void NormalizeRow(const T* input, const W* weight, float weight_offset, int64_t width,
                  float epsilon, T* out) {
  Floats squares = {};
  ForEachVector(width, [&](int64_t i, int count) {
    const Floats values = Load(input + i, count);
    squares += values * values;
  });
  const float scale = 1.0f / std::sqrt(Sum(squares) / static_cast<float>(width) + epsilon);
  ForEachVector(width, [&](int64_t i, int count) {
    const Floats scaled = Load(input + i, count) * scale;
    Store(out + i, weight ? scaled * (Load(weight + i, count) + weight_offset) : scaled, count);
  });
}

// Calls back with a value of the input's element type, and a pointer to the weight in its own.
template <class Callback>
Status DispatchNorm(const Tensor& input, const Tensor& weight, Callback callback) {
  return DispatchFloat(input.dtype, [&](auto element) {
    return HasWiderWeight(weight, input) ? callback(element, weight.as<const float>())
                                         : callback(element, weight.as<const decltype(element)>());
  });
}

}  // namespace infiniops::cpu
