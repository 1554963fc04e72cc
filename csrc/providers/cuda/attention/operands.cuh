// The operands of the attention kernels, and the choice of an instantiation.
#pragma once

#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::attention {

// A view of `q` or `out`, [(batch,) tokens, heads, head_size], with GQA packing: the query heads of
// one KV head become more rows, row = token * group + head in the group. So they share one read of
// K and V.
template <class T>
struct QueryRows {
  T* data;
  int64_t batch_stride, token_stride, head_stride;
  Divisor group;

  static QueryRows Of(const Tensor& tensor, int64_t kv_heads) {
    if (!tensor.present) return {};
    return {tensor.as<T>(), tensor.rank() == 4 ? tensor.stride(0) : 0, tensor.stride(-3),
            tensor.stride(-2), Divisor::Of(tensor.shape[-2] / kv_heads)};
  }

  __device__ __forceinline__ int Token(int row) const { return group.Quotient(row); }

  __device__ __forceinline__ int Head(int kv_head, int row) const {
    return row + (kv_head - Token(row)) * group.value;
  }

  __device__ __forceinline__ T* At(int sequence, int kv_head, int row) const {
    return data + sequence * batch_stride + Token(row) * token_stride +
           Head(kv_head, row) * head_stride;
  }
};

// The LSE that the operators return is a natural logarithm, and +inf for a row that saw no key.
__device__ __forceinline__ float NaturalLse(float base2) {
  constexpr float kLn2 = 0.6931471805599453f;
  return base2 == -INFINITY ? INFINITY : base2 * kLn2;
}

// The addresses of some channels of an output row, and of its LSE.
template <class T>
struct OutputPlace {
  T* channels;
  float* lse;  // Null but for a row's first channels.
};

// The output and the LSE of an attention call.
template <class T>
struct AttentionOutputs {
  QueryRows<T> out;
  QueryRows<float> lse;  // Its data is null if it was not asked for.

  static AttentionOutputs Of(const AttentionOperator& op, int64_t kv_heads) {
    return {QueryRows<T>::Of(op.out, kv_heads), QueryRows<float>::Of(ByToken(op.lse), kv_heads)};
  }

  __device__ __forceinline__ OutputPlace<T> At(int sequence, int kv_head, int row,
                                               int channel) const {
    return {out.At(sequence, kv_head, row) + channel,
            lse.data && channel == 0 ? lse.At(sequence, kv_head, row) : nullptr};
  }

  __device__ __forceinline__ void StoreLse(int sequence, int kv_head, int row, float base2) const {
    if (lse.data) *lse.At(sequence, kv_head, row) = NaturalLse(base2);
  }
};

// One head's K or V in one layer. Finding a slot is then a single 32-bit multiply-add.
template <class T>
struct HeadSlots {
  const char* first;
  uint32_t slot_bytes;

  __device__ __forceinline__ HeadSlots(const SlotArray<T>& array, int layer, int head)
      : first(reinterpret_cast<const char*>(array.At(layer, 0, head))),
        slot_bytes(static_cast<uint32_t>(array.slot_stride * sizeof(T))) {}

  __device__ __forceinline__ const T* operator[](int slot) const {
    return reinterpret_cast<const T*>(first + uint64_t{static_cast<uint32_t>(slot)} * slot_bytes);
  }
};

// A warp's page table lookup. It finds the slots of `kRows` keys at a time, one in each lane.
template <int kRows>
struct SlotFinder {
  const SequenceSlots slots;
  const int end_key;
  bool poisoned;  // Becomes true at a page out of range.

  __device__ __forceinline__ unsigned Page(int first_key) const {
    const int key = first_key + threadIdx.x % kRows;
    return slots.Page(key, key < end_key);
  }

  // Negative for a key that is not to be read.
  __device__ __forceinline__ int Slot(int first_key, unsigned page) {
    const int key = first_key + threadIdx.x % kRows, slot = slots.Slot(key, page);
    poisoned |= key < end_key && slot == SequenceSlots::kBad;
    return key < end_key ? slot : SequenceSlots::kBad;
  }
};

constexpr int kLeaveRow = SequenceSlots::kBad - 1;

// Starts to copy a warp's `kRows` keys and their values. Lane l knows the slot of row l. That is
// kBad if the row is to be zeros, and kLeaveRow if the caller fills it.
template <int kRows, bool kMayLeave = false, class Element, int kDim>
__device__ __forceinline__ void FillKeysAndValues(SharedTile<Element, kDim> keys,
                                                  SharedTile<Element, kDim> values,
                                                  const HeadSlots<Element>& k,
                                                  const HeadSlots<Element>& v, int lane_slot,
                                                  int head_size) {
  using Shared = SharedTile<Element, kDim>;
  const auto fill = [&](int row, auto by_halves) {
    const int slot = Shared::OfFilledRow(lane_slot, row);
    constexpr bool kByHalves = decltype(by_halves)::value;
    const bool writes = !kMayLeave || slot != kLeaveRow;
    keys.template Fill<kByHalves>(row, k[slot], slot >= 0, head_size, writes);
    values.template Fill<kByHalves>(row, v[slot], slot >= 0, head_size, writes);
  };
  if (kIsFloat8<Element> && head_size % Shared::kChunkChannels) {
#pragma unroll 1
    for (int row = 0; row < kRows; row += Shared::kFillRows) fill(row, std::true_type{});
  } else {
#pragma unroll
    for (int row = 0; row < kRows; row += Shared::kFillRows) fill(row, std::false_type{});
  }
}

inline Status BadHeadSize(const Tensor& q) {
  return InvalidArgument("the CUDA kernel takes head sizes that are a multiple of 8, got ",
                         q.shape);
}

// Calls back with the head size, rounded up to one that has a kernel.
template <class Callback>
auto DispatchHeadSize(int64_t head_size, Callback callback) {
  if (head_size <= 64) return callback(Constant<64>{});
  return head_size <= 128 ? callback(Constant<128>{}) : callback(Constant<256>{});
}

// Calls back with the types of `q` and of the keys, and with the kernel's head size. `kFloat8` says
// whether the keys are fp8.
template <bool kFloat8, class Callback, class... Others>
Status DispatchAttention(Callback callback, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Others&... others) {
  const int key_alignment = kFloat8 && q.shape[-1] % kPacketBytes ? kPacketBytes / 2 : kPacketBytes;
  if (!FitWholePackets(q, others...) || !k.RowsAlignedTo(key_alignment) ||
      !v.RowsAlignedTo(key_alignment)) {
    return BadHeadSize(q);
  }
  INFINIOPS_TRY(
      ExpectCountFits("the stride of a token's keys", std::max(k.stride(-3), v.stride(-3))));
  return DispatchHalf(q.dtype, [&](auto type) {
    const auto with_cache = [&](auto cache) {
      return DispatchHeadSize(q.shape[-1], [&](auto dim) { return callback(type, cache, dim); });
    };
    if constexpr (kFloat8) {
      return DispatchFloat8(k.dtype, with_cache);
    } else {
      return with_cache(type);
    }
  });
}

}  // namespace infiniops::cuda::attention
