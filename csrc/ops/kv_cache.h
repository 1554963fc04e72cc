// How the cache write and both attention operators find keys and values.
//
// A slot is one token's place: `page * page_size + offset` in a cache, or a row of packed keys.
#pragma once

#include <algorithm>

#include "common/expect.h"

namespace infiniops {

// One of K and V: [(layers,) slots, heads, head_size].
template <class T>
struct SlotArray {
  T* data;
  int64_t layer_stride, slot_stride, head_stride;

  // `T` may be wider than an element, if it divides every stride. An absent tensor's data is null.
  static SlotArray Of(const Tensor& tensor, bool stacked) {
    if (!tensor.present) return {};
    const auto step = [&](int axis) {
      return tensor.stride(axis) * SizeOf(tensor.dtype) / static_cast<int64_t>(sizeof(T));
    };
    return {tensor.as<T>(), stacked ? step(0) : 0, step(-3), step(-2)};
  }

  INFINIOPS_HOST_DEVICE T* At(int layer, int64_t slot, int64_t head) const {
    return data + layer * layer_stride + slot * slot_stride + head * head_stride;
  }
};

// The slots of one sequence's keys.
struct SequenceSlots {
  static constexpr int kBad = -1;

  const int32_t* pages;  // Null if the keys lie side by side, as if in one endless page.
  int first_slot;
  Divisor page_size;
  int page_count;

  // A look-up in two steps and with no branch, so that a GPU can work while the first one loads.
  // A key that is `wanted` must be below the capacity of the sequence.
  INFINIOPS_HOST_DEVICE unsigned Page(int key, bool wanted) const {
    return wanted && pages ? pages[page_size.Quotient(key)] : 0;
  }

  // kBad if the page is out of range.
  INFINIOPS_HOST_DEVICE int Slot(int key, unsigned page) const {
    const int slot = static_cast<unsigned>(first_slot) + key +
                     (page - page_size.Quotient(key)) * page_size.value;
    return page < static_cast<unsigned>(page_count) ? slot : kBad;
  }

  INFINIOPS_HOST_DEVICE int Find(int key) const { return Slot(key, Page(key, true)); }
};

// A `block_table`, or its absence.
struct BlockTable {
  bool present = false;
  const int32_t* entries = nullptr;
  int64_t row_stride = 0;
  Divisor page_size = Divisor::Of(INT32_MAX);
  int page_count = 1;
  int capacity = 0;  // The most keys that one row can address.

  static BlockTable Of(const Tensor& table, const Tensor& cache) {
    if (!table.present) return {};
    return {true,
            table.as<const int32_t>(),
            table.stride(0),
            Divisor::Of(cache.shape[-3]),
            static_cast<int>(cache.shape[-4]),
            static_cast<int>(table.shape[1] * cache.shape[-3])};
  }

  INFINIOPS_HOST_DEVICE SequenceSlots Row(int64_t sequence, int first_slot_if_absent) const {
    return {entries + sequence * row_stride, present ? 0 : first_slot_if_absent, page_size,
            page_count};
  }
};

// What the values in an fp8 cache are multiplied by.
struct HeadScales {
  const float* data;    // Null for 1.
  int64_t head_stride;  // 0 if the heads share one.

  static HeadScales Of(const Tensor& scales) {
    return {scales.as<const float>(), scales.present && scales.shape[0] > 1};
  }

  INFINIOPS_HOST_DEVICE float operator[](int64_t head) const {
    return data ? data[head * head_stride] : 1.0f;
  }
};

// K and V alike, with `axes` axes after the layer's.
inline Status ValidateKeysAndValues(const char* k_name, const Tensor& k, const char* v_name,
                                    const Tensor& v, const Tensor& layer, int axes) {
  INFINIOPS_TRY(Expect("layer", layer, DType::kInt32, {}));
  if (!IsFloat8(k.dtype)) INFINIOPS_TRY(ExpectFloats(k_name, k, 0));
  INFINIOPS_TRY(ExpectRank(k_name, k, axes + layer.present, axes + layer.present));
  INFINIOPS_TRY(ExpectUnitStride(k_name, k));
  return Expect(v_name, v, k.dtype, k.shape);
}

inline Status ValidateScales(const Tensor& k_scale, const Tensor& v_scale, const Tensor& cache) {
  if ((k_scale.present || v_scale.present) && !IsFloat8(cache.dtype)) {
    return InvalidArgument("`k_scale` and `v_scale` are for fp8 caches, got ", cache.dtype);
  }
  const auto expect = [&](const char* name, const Tensor& scales) {
    return Expect(name, scales, DType::kFloat32, {scales.shape.count() == 1 ? 1 : cache.shape[-2]});
  };
  INFINIOPS_TRY(expect("k_scale", k_scale));
  return expect("v_scale", v_scale);
}

// K and V alike, [(layers,) pages, page_size, heads, head_size], with evenly spaced slots.
inline Status ValidateCaches(const char* k_name, const Tensor& k, const char* v_name,
                             const Tensor& v, const Tensor& layer) {
  INFINIOPS_TRY(ValidateKeysAndValues(k_name, k, v_name, v, layer, 4));
  for (const Tensor* cache : {&k, &v}) {
    if (cache->stride(-4) != cache->shape[-3] * cache->stride(-3)) {
      return InvalidArgument("the pages of `", k_name, "` and `", v_name, "` must be adjacent");
    }
  }
  INFINIOPS_TRY(ExpectCountFits("the page size and count", std::max(k.shape[-4], k.shape[-3])));
  return ExpectCountFits("the slots of a cache", k.shape[-4] * k.shape[-3]);
}

inline Status ValidateBlockTable(const Tensor& table, int64_t batch, const Tensor& cache) {
  if (!table.present) return {};
  INFINIOPS_TRY(ExpectRank("block_table", table, 2, 2));
  INFINIOPS_TRY(Expect("block_table", table, DType::kInt32, {batch, table.shape[1]}));
  return ExpectCountFits("the keys of a row of `block_table`", table.shape[1] * cache.shape[-3]);
}

}  // namespace infiniops
