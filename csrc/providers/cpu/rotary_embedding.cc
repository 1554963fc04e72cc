#include "providers/cpu/provider.h"
#include "providers/cpu/rotary.h"

namespace infiniops::cpu {
namespace {

template <class T>
Status RotateHeads(const RotaryEmbedding& op, const Tensor& before, const Tensor& after,
                   const Context& context) {
  const Tensor old_heads = op.ByHead(before), heads = op.ByHead(after);
  const auto old_tokens = old_heads.rows<const T>(2);
  const auto tokens = heads.rows<T>(2);
  const auto positions = op.positions.rows<const int32_t>(0);
  const auto table = op.cos_sin_cache.rows<const char>();
  const int64_t width = 2 * op.pairs();
  const auto rotate = [&](int64_t begin, int64_t end) {
    Rotation rotation(op.pairs(), op.is_neox, op.inverse);
    for (int64_t token = begin; token < end; ++token) {
      const int position = *positions[token];
      const bool known = InRange(position, op.cos_sin_cache.shape[0]);
      if (known) {
        DispatchFloat(op.cos_sin_cache.dtype, [&](auto element) {
          const auto* angles = reinterpret_cast<const decltype(element)*>(table[position]);
          rotation.SetAngles(angles, angles + op.pairs());
        });
      }
      for (int64_t index = 0; index < heads.shape[-2]; ++index) {
        T* head = tokens[token] + index * heads.stride(-2);
        if (!known) {
          std::memset(head, kNanByte, op.head_size * sizeof(T));
          continue;
        }
        std::memmove(head, old_tokens[token] + index * old_heads.stride(-2),
                     op.head_size * sizeof(T));
        rotation.Rotate(head + op.rope_dim_offset);
      }
    }
  };
  return ParallelFor(context, op.positions.shape.count(), heads.shape[-2] * width, rotate);
}

}  // namespace

Status Run(const RotaryEmbedding& op, const Context& context) {
  return DispatchFloat(op.query.dtype, [&](auto element) {
    using T = decltype(element);
    INFINIOPS_TRY(RotateHeads<T>(op, op.query, op.query_out, context));
    return op.key.present ? RotateHeads<T>(op, op.key, op.key_out, context) : Status();
  });
}

}  // namespace infiniops::cpu
