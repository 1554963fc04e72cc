// The operands of the attention kernels, and the choice of an instantiation.
#pragma once

#include "providers/cuda/attention/shared_tile.cuh"

namespace infiniops::cuda::attention {

// `q` or `out`, [(batch,) tokens, heads, head_size]. The kernels see the heads of a group as more
// rows, row = token * group + head in the group, so that they share one read of K and V.
template <class T>
struct QueryRows {
  T* data;
  int64_t batch_stride, token_stride, head_stride;
  int group;

  static QueryRows Of(const Tensor& tensor, int64_t kv_heads) {
    return {tensor.as<T>(), tensor.rank() == 4 ? tensor.stride(0) : 0, tensor.stride(-3),
            tensor.stride(-2), static_cast<int>(tensor.shape[-2] / kv_heads)};
  }

  __device__ __forceinline__ int Token(int row) const {
    return static_cast<unsigned>(row) / static_cast<unsigned>(group);
  }

  __device__ __forceinline__ T* At(int sequence, int kv_head, int row) const {
    const int token = Token(row);
    return data + sequence * batch_stride + token * token_stride +
           (row + (kv_head - token) * group) * head_stride;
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

// Calls back with the element type and the head size, rounded up to one that has a kernel.
template <class Callback, class... Others>
Status DispatchAttention(Callback callback, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Others&... others) {
  if (!FitWholePackets(q, k, v, others...)) {
    return InvalidArgument("the CUDA kernel takes head sizes that are a multiple of 8, got ",
                           q.shape);
  }
  INFINIOPS_TRY(
      ExpectCountFits("the stride of a token's keys", std::max(k.stride(-3), v.stride(-3))));
  return DispatchHalf(q.dtype, [&](auto type) {
    if (q.shape[-1] <= 64) return callback(type, Constant<64>{});
    if (q.shape[-1] <= 128) return callback(type, Constant<128>{});
    return callback(type, Constant<256>{});
  });
}

}  // namespace infiniops::cuda::attention
