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

// A divisor for fast division (CUTLASS's FastDivmod). It divides numbers below 2^31 with a
// multiplication and a shift, where a GPU's own division takes some twenty dependent instructions.
struct Divisor {
  int value = 1, shift = 0;
  uint32_t multiplier = 1;

  // A divisor of 0 is allowed, but then only its `value` may be used.
  static Divisor Of(int64_t divisor) {
    Divisor made{static_cast<int>(divisor)};
    while (int64_t{1} << made.shift < divisor) ++made.shift;
    if (divisor > 0) made.multiplier = (((int64_t{1} << made.shift) - divisor) << 32) / divisor + 1;
    return made;
  }

  INFINIOPS_HOST_DEVICE int Quotient(uint32_t number) const {
    return (static_cast<uint32_t>(uint64_t{number} * multiplier >> 32) + number) >> shift;
  }
  INFINIOPS_HOST_DEVICE int Remainder(int number) const {
    return number - Quotient(number) * value;
  }
};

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
