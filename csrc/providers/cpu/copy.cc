#include <cstring>

#include "providers/cpu/parallel.h"

namespace infiniops::cpu {

Status Run(const Copy& op, const Context& context) {
  const Copy::Views views = op.views();
  const auto from = views.from.rows<const char>();
  const auto to = views.to.rows<char>();
  const int64_t run = views.to.shape[-1];
  return ForEach(context, views.to.shape.DropLast().count(), run, [&](int64_t row) {
    std::memmove(to[row], from[row], run * SizeOf(op.out.dtype));
  });
}

}  // namespace infiniops::cpu
