#pragma once

#include "common/expect.h"

namespace infiniops {

// Rotates pairs of channels in every head of `query` and `key`, by each token's position.
// A token whose position is out of range becomes NaN.
struct RotaryEmbedding {
  static constexpr const char* kName = "rotary_embedding";

  Tensor positions, query, key, cos_sin_cache;
  Tensor query_out, key_out;  // Each has its operand's shape, and mostly its buffer too.
  int64_t head_size = 0, rope_dim_offset = 0;
  bool is_neox = true, inverse = false;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Input("positions", positions);
    bind.Rewritten("query", query, query_out);
    bind.OptionalRewritten("key", key, key_out);
    bind.Input("cos_sin_cache", cos_sin_cache);
    bind.Option("head_size", head_size);
    bind.Option("is_neox", is_neox);
    bind.Option("rope_dim_offset", rope_dim_offset);
    bind.Option("inverse", inverse);
  }

  // `query` or `key` as [..., heads, head_size].
  Tensor ByHead(const Tensor& tensor) const {
    return tensor.rank() == positions.rank() + 1 ? tensor.SplitLast(head_size) : tensor;
  }

  int64_t pairs() const { return cos_sin_cache.shape[1] / 2; }

  Status Validate() const {
    INFINIOPS_TRY(ExpectDType("positions", positions, DType::kInt32));
    INFINIOPS_TRY(ExpectRank("positions", positions, 1, 2));
    INFINIOPS_TRY(ExpectFloats("cos_sin_cache", cos_sin_cache, 2, 2));
    const int64_t width = cos_sin_cache.shape[1];
    if (width < 2 || width % 2 || head_size < width ||
        !InRange(rope_dim_offset, head_size - width + 1)) {
      return InvalidArgument("`cos_sin_cache` must have an even width that fits in `head_size` ",
                             head_size, " after `rope_dim_offset` ", rope_dim_offset, ", got ",
                             width);
    }
    INFINIOPS_TRY(ValidateHeads("query", query));
    return key.present ? ValidateHeads("key", key) : Status();
  }

  bool empty() const { return query.empty() && (!key.present || key.empty()); }

 private:
  Status ValidateHeads(const char* name, const Tensor& tensor) const {
    INFINIOPS_TRY(ExpectFloats(name, tensor, positions.rank() + 1, positions.rank() + 2));
    const int64_t heads = ByHead(tensor).shape[-2];
    INFINIOPS_TRY(ExpectCountFits("the channels of a token", heads * head_size));
    return Expect(name, tensor, query.dtype,
                  tensor.rank() == positions.rank() + 1
                      ? positions.shape.Append(heads * head_size)
                      : positions.shape.Append(heads).Append(head_size));
  }
};

}  // namespace infiniops
