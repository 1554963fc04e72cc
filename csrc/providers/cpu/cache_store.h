// How the cache write and the append store one head of one token.
#pragma once

#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

// An fp8 cache gets `head / scale`, and any other the same bits.
template <class T>
void StoreHead(const T* head, int64_t size, float scale, DType cache_dtype, void* target) {
  const auto quantize = [&](auto* elements) {
    ForEachVector(size, [&](int64_t i, int count) {
      Store(elements + i, Load(head + i, count) / scale, count);
    });
  };
  if (cache_dtype == DType::kFloat8E4M3) return quantize(static_cast<Float8E4M3*>(target));
  if (cache_dtype == DType::kFloat8E5M2) return quantize(static_cast<Float8E5M2*>(target));
  std::memmove(target, head, size * sizeof(T));
}

}  // namespace infiniops::cpu
