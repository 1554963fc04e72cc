// What the two operators' plans have in common.
//
// The library's `seqlen_k` is the most keys that it expects: a cache's capacity, or `max_seqlen_k`.
// It treats a window bound of `seqlen_k` or more as no limit, and replaces no limit on one side by
// `seqlen_k`. Both are right only if no sequence has more than `seqlen_k` queries, so a plan never
// passes a smaller value.
#pragma once

#include "providers/flash_attn/launch.cuh"

namespace infiniops::flash_attn {

constexpr int64_t kMaxSeqlenK = 1 << 29;  // The library adds it to positions, in 32 bits.

inline Status ExpectSeqlenFits(int64_t seqlen_k) {
  if (seqlen_k <= kMaxSeqlenK) return {};
  return InvalidArgument("a sequence may have room for at most ", kMaxSeqlenK, " tokens, got ",
                         seqlen_k);
}

// The library loads 16 bytes at a time. For another head size it would copy whole caches.
inline Status ExpectPackets(std::initializer_list<const Tensor*> tensors) {
  for (const Tensor* tensor : tensors) {
    if (!tensor->empty() && !tensor->RowsAlignedTo(16)) {
      return InvalidArgument("rows must start and end on multiples of 16 bytes, got ",
                             tensor->dtype, ' ', tensor->shape);
    }
  }
  return {};
}

inline Status ExpectPages(const Tensor& block_table, const Tensor& cache) {
  if (!block_table.present || cache.shape[-3] > 0) return {};
  return InvalidArgument("a page must hold at least 1 token, got a cache of ", cache.shape);
}

// The layers' pages, rows or tokens, end to end.
inline Status MergeLayers(const Tensor& layer, Tensor& k, Tensor& v) {
  if (!layer.present) return {};
  Shape merged = {k.shape[0] * k.shape[1]};
  for (int axis = 2; axis < k.rank(); ++axis) merged = merged.Append(k.shape[axis]);
  for (Tensor* tensor : {&k, &v}) *tensor = Tensor::Dense(tensor->data, tensor->dtype, merged);
  return ExpectCountFits("the pages, rows or tokens of all layers", merged[0]);
}

inline void ClaimAtLeast(Tensor& tensor, int axis, int64_t size) {
  if (tensor.present) tensor.shape.sizes[axis] = std::max(tensor.shape[axis], size);
}

inline bool Limits(int64_t window_bound, int64_t seqlen_k) {
  return InRange(window_bound, seqlen_k);
}

// The library's causal kernel adds `slope * key` for ALiBi, which shifts the LSE, and subtracting
// the shift would leave few of float32's digits. A left bound that hides nothing picks a kernel
// with the true bias. Its output is rounded otherwise than PyTorch's, so it only gives the LSE.
template <class Call>
std::optional<Call> CallForLse(Call call, int64_t seqlen_k) {
  const bool is_causal = call.window_right == 0 && !Limits(call.window_left, seqlen_k);
  if (!call.lse.present || !call.alibi_slopes.present || !is_causal) return std::nullopt;
  call.window_left = seqlen_k - 1;
  return call;
}

// A block table and its checked copy, which has page 0 for each entry that is out of range.
struct SafeTable {
  // Whether a sequence uses, or writes to, a page that is out of range.
  struct BadPages {
    bool used = false, written = false;
  };

  BlockTable from;
  int from_width;
  int32_t* to;
  int width;

  static SafeTable Of(const Tensor& given, const Tensor& cache, const Tensor& safe) {
    if (!given.present) return {};
    return {BlockTable::Of(given, cache), static_cast<int>(given.shape[1]), safe.as<int32_t>(),
            static_cast<int>(safe.shape[1])};
  }

  // The whole block calls it. The sequence uses the keys from `first_key` to `end_key`, and writes
  // those from `first_new_key` on. One with no keys may have no row in the table.
  __device__ BadPages CopyRow(int sequence, int row, int layer, int first_key, int first_new_key,
                              int end_key) const {
    if (!from.present) return {};
    BadPages bad;
    for (int entry = threadIdx.x; entry < width; entry += blockDim.x) {
      const bool exists = end_key > 0 && entry < from_width;
      const int page = exists ? from.entries[sequence * from.row_stride + entry] : -1;
      const bool is_good = InRange(page, from.page_count);
      to[int64_t{row} * width + entry] = is_good ? layer * from.page_count + page : 0;
      const int64_t start = int64_t{entry} * from.page_size.value;
      const int64_t stop = min(start + from.page_size.value, int64_t{end_key});
      bad.used |= !is_good && max(start, int64_t{first_key}) < stop;
      bad.written |= !is_good && max(start, int64_t{first_new_key}) < stop;
    }
    return {__syncthreads_or(bad.used) != 0, __syncthreads_or(bad.written) != 0};
  }
};

__device__ inline void SetKinds(int32_t* kinds, int first_token, int tokens, SequenceKind kind) {
  for (int token = threadIdx.x; token < tokens; token += blockDim.x) {
    kinds[first_token + token] = static_cast<int>(kind);
  }
}

}  // namespace infiniops::flash_attn
