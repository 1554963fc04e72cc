// Index arithmetic for host and device code, and checks on indices that arrive as data.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define INFINIOPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define INFINIOPS_HOST_DEVICE inline
#endif

namespace infiniops {

template <class Int>
INFINIOPS_HOST_DEVICE constexpr Int CeilDiv(Int count, int64_t divisor) {
  return (count + static_cast<Int>(divisor) - 1) / static_cast<Int>(divisor);
}

template <class Int>
INFINIOPS_HOST_DEVICE constexpr Int RoundUp(Int count, int64_t multiple) {
  return CeilDiv(count, multiple) * static_cast<Int>(multiple);
}

INFINIOPS_HOST_DEVICE constexpr bool InRange(int64_t index, int64_t size) {
  return index >= 0 && index < size;
}

// The `layer=` operand: picks one of `count` stacked arrays.
struct LayerIndex {
  static constexpr int kBad = -1;

  const int32_t* index = nullptr;  // Null if nothing is stacked.
  int64_t count = 1;

  INFINIOPS_HOST_DEVICE int Read() const {
    if (index == nullptr) return 0;
    const int layer = *index;
    return InRange(layer, count) ? layer : kBad;
  }
};

}  // namespace infiniops
