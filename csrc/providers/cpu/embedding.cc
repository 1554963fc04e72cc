#include <cstring>

#include "providers/cpu/parallel.h"

namespace infiniops::cpu {

Status Run(const Embedding& op, const Context& context) {
  const auto out = op.out.rows<char>();
  const auto ids = op.input.rows<const int32_t>(0);
  const auto weight = op.weight.rows<const char>();
  const int64_t row_bytes = op.out.shape[-1] * SizeOf(op.out.dtype);
  return ForEach(context, op.input.shape.count(), op.out.shape[-1], [&](int64_t token) {
    if (const int id = *ids[token]; InRange(id, op.weight.shape[0])) {
      std::memcpy(out[token], weight[id], row_bytes);
    } else {
      std::memset(out[token], kNanByte, row_bytes);
    }
  });
}

}  // namespace infiniops::cpu
