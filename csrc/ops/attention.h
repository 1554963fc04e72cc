// What the two attention operators have in common.
#pragma once

#include "ops/kv_cache.h"

namespace infiniops {

constexpr int kMaxHeadSize = 256;

// What a sequence's output rows hold.
enum class SequenceKind { kNormal, kPadding /* zeros */, kBad /* NaN */ };

struct AttentionMask {
  bool causal;

  // How many of the first keys query `query` sees. The last query lines up with the last key.
  INFINIOPS_HOST_DEVICE int VisibleKeys(int query, int queries, int keys) const {
    const int hidden = causal ? queries - 1 - query : 0;
    return hidden < keys ? keys - hidden : 0;
  }
};

// `q` is [..., heads, head_size] and `k` [..., kv_heads, head_size].
inline Status ValidateHeads(const Tensor& q, const Tensor& k) {
  INFINIOPS_TRY(ExpectDType("q", q, k.dtype));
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

}  // namespace infiniops
