#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

// The heads of `query`, followed by those of `key`.
template <class T>
struct Heads {
  // The heads of one of the two operands.
  struct HeadArray {
    Rows<T> tokens;
    int64_t stride = 0;
    int count = 0;
  };
  HeadArray query, key;

  static Heads Of(const RotaryEmbedding& op, const Tensor& query, const Tensor& key) {
    const auto part = [&](const Tensor& tensor) -> HeadArray {
      if (!tensor.present) return {};
      const Tensor heads = op.ByHead(tensor);
      return {heads.rows<T>(2), heads.stride(-2), static_cast<int>(heads.shape[-2])};
    };
    return {part(query), part(key)};
  }

  __device__ __forceinline__ T* At(int64_t token, int head) const {
    return head < query.count ? query.tokens[token] + head * query.stride
                              : key.tokens[token] + (head - query.count) * key.stride;
  }
};

template <class Table, int kWidth>
__device__ __forceinline__ void LoadFloats(const Table* source, float (&values)[kWidth]) {
  constexpr int kStep =
      kWidth * sizeof(Table) > kPacketBytes ? kPacketBytes / sizeof(Table) : kWidth;
#pragma unroll
  for (int i = 0; i < kWidth; i += kStep) {
    const auto packet = Packet<Table, kStep>::Load(source + i);
#pragma unroll
    for (int j = 0; j < kStep; ++j) values[i + j] = packet[j];
  }
}

// The ForEach body of RoPE. A thread rotates `kWidth` pairs of one head, which lie in two packets.
template <class T, class Table, int kWidth>
struct Rotate {
  Rows<const int32_t> positions;
  Heads<const T> before;
  Heads<T> after;
  Rows<const Table> table;
  int64_t table_rows;
  int head_size, offset, pairs;
  bool is_neox;
  float sine_sign;

  __device__ void operator()(int64_t token, int64_t column) const {
    const int threads_per_head = pairs / kWidth;
    const int head = static_cast<int>(column) / threads_per_head;
    const int thread = static_cast<int>(column) - head * threads_per_head;
    const T* source = before.At(token, head);
    T* target = after.At(token, head);
    const int position = *positions[token];
    if (!InRange(position, table_rows)) {
      for (int i = thread; i < head_size; i += threads_per_head) target[i] = static_cast<T>(NAN);
      return;
    }
    if (source != target && head_size > 2 * pairs) {
      for (int i = thread; i < head_size; i += threads_per_head) {
        if (!InRange(i - offset, 2 * pairs)) target[i] = source[i];
      }
    }
    const int pair = thread * kWidth;
    float cosine[kWidth], sine[kWidth];
    LoadFloats(table[position] + pair, cosine);
    LoadFloats(table[position] + pairs + pair, sine);
    if (is_neox) {
      RotatePairs<true>(source, target, offset + pair, pairs, cosine, sine);
    } else {
      RotatePairs<false>(source, target, offset + 2 * pair, kWidth, cosine, sine);
    }
  }

  template <bool kNeox>
  __device__ __forceinline__ void RotatePairs(const T* source, T* target, int first, int gap,
                                              const float (&cosine)[kWidth],
                                              const float (&sine)[kWidth]) const {
    Packet<T, kWidth> both[2] = {Packet<T, kWidth>::Load(source + first),
                                 Packet<T, kWidth>::Load(source + first + gap)};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int at_x = kNeox ? i : 2 * i, at_y = kNeox ? kWidth + i : 2 * i + 1;
      const float x = both[at_x / kWidth][at_x % kWidth], y = both[at_y / kWidth][at_y % kWidth];
      both[at_x / kWidth].Set(at_x % kWidth, x * cosine[i] - y * (sine_sign * sine[i]));
      both[at_y / kWidth].Set(at_y % kWidth, y * cosine[i] + x * (sine_sign * sine[i]));
    }
    both[0].Store(target + first);
    both[1].Store(target + first + gap);
  }
};

}  // namespace

Status Run(const RotaryEmbedding& op, const Context& context) {
  const auto halves = [&](const Tensor& tensor) {
    return tensor.present ? op.ByHead(tensor).SliceLast(op.rope_dim_offset, op.pairs()) : tensor;
  };
  const bool wide = FitWholePackets(halves(op.query), halves(op.key), halves(op.query_out),
                                    halves(op.key_out), op.cos_sin_cache.SliceLast(0, op.pairs()));
  return DispatchPackets(op.query.dtype, wide, [&](auto type, auto width) {
    using T = typename decltype(type)::type;
    constexpr int kWidth = decltype(width)::value;
    const auto before = Heads<const T>::Of(op, op.query, op.key);
    const auto after = Heads<T>::Of(op, op.query_out, op.key_out);
    const int64_t columns = (int64_t{after.query.count} + after.key.count) * (op.pairs() / kWidth);
    return DispatchFloat(op.cos_sin_cache.dtype, [&](auto table_type) {
      using Table = typename decltype(table_type)::type;
      return ForEach(context, op.positions.shape.count(), columns,
                     Rotate<T, Table, kWidth>{
                         op.positions.rows<const int32_t>(0), before, after,
                         op.cos_sin_cache.rows<const Table>(), op.cos_sin_cache.shape[0],
                         static_cast<int>(op.head_size), static_cast<int>(op.rope_dim_offset),
                         static_cast<int>(op.pairs()), op.is_neox, op.inverse ? -1.0f : 1.0f});
    });
  });
}

}  // namespace infiniops::cuda
