// The row that rms_norm and fused_add_rms_norm share.
#pragma once

#include <cmath>

#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

template <class T>
void NormalizeRow(const T* input, const T* weight, int64_t width, float epsilon, T* out) {
  Floats squares = {};
  ForEachVector(width, [&](int64_t i, int count) {
    const Floats values = Load(input + i, count);
    squares += values * values;
  });
  const float scale = 1.0f / std::sqrt(Sum(squares) / static_cast<float>(width) + epsilon);
  ForEachVector(width, [&](int64_t i, int count) {
    const Floats scaled = Load(input + i, count) * scale;
    Store(out + i, weight ? scaled * Load(weight + i, count) : scaled, count);
  });
}

}  // namespace infiniops::cpu
