#include "providers/cpu/norm.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const RmsNorm& op, const Context& context) {
  return DispatchNorm(op.input, op.weight, [&](auto element, const auto* weight) {
    using T = decltype(element);
    const auto inputs = op.input.rows<const T>();
    const auto outs = op.out.rows<T>();
    const int64_t width = op.input.shape[-1];
    return ForEach(context, op.input.shape.DropLast().count(), width, [&](int64_t row) {
      NormalizeRow(inputs[row], weight, op.weight_offset, width, op.epsilon, outs[row]);
    });
  });
}

}  // namespace infiniops::cpu
