#include "providers/cpu/provider.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

Status Run(const Copy& op, const Context& context) {
  const Copy::Views views = op.views();
  const int64_t rows = views.to.shape.DropLast().count(), run = views.to.shape[-1];
  if (op.src.dtype == op.out.dtype) {
    const auto from = views.from.rows<const char>();
    const auto to = views.to.rows<char>();
    return ForEach(context, rows, run, [&](int64_t row) {
      std::memmove(to[row], from[row], run * SizeOf(op.out.dtype));
    });
  }
  return DispatchFloat(op.src.dtype, [&](auto source) {
    return DispatchFloat(op.out.dtype, [&](auto target) {
      const auto from = views.from.rows<const decltype(source)>();
      const auto to = views.to.rows<decltype(target)>();
      return ForEach(context, rows, run, [&](int64_t row) { Convert(from[row], run, to[row]); });
    });
  });
}

}  // namespace infiniops::cpu
