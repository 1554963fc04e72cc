#include "providers/cpu/norm.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const FusedAddRmsNorm& op, const Context& context) {
  return DispatchNorm(op.input, op.weight, [&](auto element, const auto* weight) {
    using T = decltype(element);
    const auto inputs = op.input.rows<const T>(), residuals = op.residual.rows<const T>();
    const auto outs = op.input_out.rows<T>(), sums = op.residual_out.rows<T>();
    const int64_t width = op.input.shape[-1];
    return ForEach(context, op.input.shape.DropLast().count(), 2 * width, [&](int64_t row) {
      const T *input = inputs[row], *residual = residuals[row];
      T* const sum = sums[row];
      ForEachVector(width, [&](int64_t i, int count) {
        Store(sum + i, Load(input + i, count) + Load(residual + i, count), count);
      });
      NormalizeRow(sum, weight, op.weight_offset, width, op.epsilon, outs[row]);
    });
  });
}

}  // namespace infiniops::cpu
