// rms_norm and fused_add_rms_norm.
#include <cmath>

#include "providers/cpu/parallel.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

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

}  // namespace

Status Run(const RmsNorm& op, const Context& context) {
  return DispatchFloat(op.input.dtype, [&](auto element) {
    using T = decltype(element);
    const auto inputs = op.input.rows<const T>();
    const auto outs = op.out.rows<T>();
    const int64_t width = op.input.shape[-1];
    return ForEach(context, op.input.shape.DropLast().count(), width, [&](int64_t row) {
      NormalizeRow(inputs[row], op.weight.as<const T>(), width, op.epsilon, outs[row]);
    });
  });
}

Status Run(const FusedAddRmsNorm& op, const Context& context) {
  return DispatchFloat(op.input.dtype, [&](auto element) {
    using T = decltype(element);
    const auto inputs = op.input.rows<T>(), residuals = op.residual.rows<T>();
    const int64_t width = op.input.shape[-1];
    return ForEach(context, op.input.shape.DropLast().count(), 2 * width, [&](int64_t row) {
      T *input = inputs[row], *residual = residuals[row];
      ForEachVector(width, [&](int64_t i, int count) {
        Store(residual + i, Load(input + i, count) + Load(residual + i, count), count);
      });
      NormalizeRow(residual, op.weight.as<const T>(), width, op.epsilon, input);
    });
  });
}

}  // namespace infiniops::cpu
