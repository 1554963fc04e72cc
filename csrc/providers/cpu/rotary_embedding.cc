#include <vector>

#include "providers/cpu/parallel.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

// `angles` holds the cosines, then the sines.
template <bool kNeox>
void Turn(float* channels, const float* angles, int64_t pairs, float sine_sign) {
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t at_x = kNeox ? i : 2 * i, at_y = kNeox ? pairs + i : 2 * i + 1;
    const float x = channels[at_x], y = channels[at_y];
    const float cosine = angles[i], sine = sine_sign * angles[pairs + i];
    channels[at_x] = x * cosine - y * sine;
    channels[at_y] = y * cosine + x * sine;
  }
}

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
    std::vector<float> angles(width), channels(width);
    for (int64_t token = begin; token < end; ++token) {
      const int position = *positions[token];
      const bool known = InRange(position, op.cos_sin_cache.shape[0]);
      if (known) {
        DispatchFloat(op.cos_sin_cache.dtype, [&](auto element) {
          Convert(reinterpret_cast<const decltype(element)*>(table[position]), width,
                  angles.data());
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
        Convert(head + op.rope_dim_offset, width, channels.data());
        (op.is_neox ? Turn<true> : Turn<false>)(channels.data(), angles.data(), op.pairs(),
                                                op.inverse ? -1 : 1);
        Convert(channels.data(), width, head + op.rope_dim_offset);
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
