// What the two attention operators have in common.
#pragma once

#include <cmath>

#include "ops/kv_cache.h"

namespace infiniops {

constexpr int kMaxHeadSize = 256;

// An LSE or its cotangent with the axes of `out`: [(batch,) tokens, heads, 1].
inline Tensor ByToken(const Tensor& lse) {
  return lse.present ? lse.SwapLastTwo().AppendAxis() : lse;
}

// What a sequence's output rows hold.
enum class SequenceKind { kNormal, kPadding /* zeros */, kBad /* NaN */ };

// A query at position p sees the keys from p - left to p + right. A causal mask has `right` 0.
struct AttentionMask {
  static constexpr int kNoLimit = INT32_MAX;

  int left, right;

  // The last query lines up with the last key.
  static INFINIOPS_HOST_DEVICE int Position(int query, int queries, int keys) {
    return query - queries + keys;
  }

  // nvcc 13.0 turns `a > b ? a - b : 0` into `max(a - b, 0)` even where that overflows, so a
  // negative position is put aside first.
  INFINIOPS_HOST_DEVICE int FirstKey(int position) const {
    const int first = (position > 0 ? position : 0) - left;
    return first > 0 ? first : 0;
  }

  INFINIOPS_HOST_DEVICE int EndKey(int position, int keys) const {
    const int ahead = keys - 1 - position, end = position + 1 + (right < ahead ? right : ahead);
    return end > 0 ? end : 0;
  }
};

// Which of a sequence's last `queries` keys each query sees. It sees all the keys before those.
struct TreeMask {
  static constexpr int kMaxQueries = 64;

  const uint8_t* visible;
  int64_t sequence_stride, query_stride;
  int queries;  // 0 if there is no mask.

  static TreeMask Of(const Tensor& mask) {
    if (!mask.present) return {};
    return {mask.as<const uint8_t>(), mask.rank() == 3 ? mask.stride(0) : 0, mask.stride(-2),
            static_cast<int>(mask.shape[-1])};
  }

  // The key of the first column. It is negative if there are fewer keys than queries.
  INFINIOPS_HOST_DEVICE int FirstKey(int keys) const { return keys - queries; }

  INFINIOPS_HOST_DEVICE const uint8_t* Row(int sequence, int query) const {
    return visible + sequence * sequence_stride + query * query_stride;
  }
};

// How a query's product with a key becomes a score: scaled, capped, biased, then masked.
struct Scoring {
  float scale;
  float softcap;        // 0 if there is none.
  const float* slopes;  // ALiBi's, or null.
  int64_t slopes_per_sequence;
  AttentionMask mask;
  HeadScales k_scale, v_scale;
  TreeMask tree;  // With one, `mask` has no limits, and there are no slopes.

  INFINIOPS_HOST_DEVICE float Slope(int sequence, int head) const {
    return slopes ? slopes[sequence * slopes_per_sequence + head] : 0.0f;
  }
};

// The outputs, the last five operands and the options that both operators have.
struct AttentionOperator {
  Tensor out, lse, q, block_table, alibi_slopes, layer, k_scale, v_scale;
  Tensor tree_mask;  // Only FlashAttnWithKvcache binds it.
  float softmax_scale = 1, softcap = 0;
  int64_t window_left = -1, window_right = -1;  // Negative for no limit.

  AttentionMask mask() const {
    const auto bound = [](int64_t size) {
      return InRange(size, AttentionMask::kNoLimit) ? static_cast<int>(size)
                                                    : AttentionMask::kNoLimit;
    };
    return {bound(window_left), bound(window_right)};
  }

  Scoring scoring() const {
    return {softmax_scale,
            softcap,
            alibi_slopes.as<const float>(),
            alibi_slopes.rank() == 2 ? alibi_slopes.stride(0) : 0,
            mask(),
            HeadScales::Of(k_scale),
            HeadScales::Of(v_scale),
            TreeMask::Of(tree_mask)};
  }

  bool empty() const { return out.empty(); }

 protected:
  template <class Binder>
  void BindFirst(Binder& bind) {
    bool return_lse = false;
    bind.Option("return_lse", return_lse);
    bind.Output("out", out);
    if (return_lse) bind.Output("lse", lse);
    bind.Input("q", q);
  }

  template <class Binder>
  void BindLast(Binder& bind) {
    bind.OptionalInput("block_table", block_table);
    bind.OptionalInput("alibi_slopes", alibi_slopes);
    bind.OptionalInput("layer", layer);
    bind.OptionalInput("k_scale", k_scale);
    bind.OptionalInput("v_scale", v_scale);
    bind.Option("softmax_scale", softmax_scale);
    bind.Option("softcap", softcap);
    bind.Option("window_left", window_left);
    bind.Option("window_right", window_right);
  }

  // `q` is [..., tokens, heads, head_size] and `k` [..., kv_heads, head_size].
  Status ValidateShared(const Tensor& k, int64_t batch) const {
    INFINIOPS_TRY(Expect("out", out, q.dtype, q.shape));
    INFINIOPS_TRY(ValidateHeads(k));
    const int64_t heads = q.shape[-2];
    INFINIOPS_TRY(
        Expect("lse", lse, DType::kFloat32, q.shape.DropLast(3).Append(heads).Append(q.shape[-3])));
    INFINIOPS_TRY(ValidateBlockTable(block_table, batch, k));
    INFINIOPS_TRY(Expect("alibi_slopes", alibi_slopes, DType::kFloat32,
                         alibi_slopes.rank() == 2 ? Shape{batch, heads} : Shape{heads}));
    if (!(softcap >= 0 && std::isfinite(softcap))) {
      return InvalidArgument("`softcap` must be finite and not negative, got ", softcap);
    }
    return ValidateScales(k_scale, v_scale, k);
  }

 private:
  Status ValidateHeads(const Tensor& k) const {
    if (!IsFloat8(k.dtype)) INFINIOPS_TRY(ExpectDType("q", q, k.dtype));
    if (q.shape[-1] != k.shape[-1] || q.shape[-1] > kMaxHeadSize) {
      return InvalidArgument("`q` and the keys must share a head size of at most ", kMaxHeadSize,
                             ", got ", q.shape, " and ", k.shape);
    }
    if (k.shape[-2] == 0 || q.shape[-2] % k.shape[-2]) {
      return InvalidArgument("the heads of `q` must be a multiple of the keys', got ", q.shape,
                             " and ", k.shape);
    }
    return ExpectCountFits("the tokens of `q` times its heads", q.shape.DropLast().count());
  }
};

}  // namespace infiniops
