// The order that argmax ranks values by.
#pragma once

#include <cstdint>
#include <cstring>

#include "common/indexing.h"

namespace infiniops {

// An integer that sorts as torch's argmax does: every NaN on top, and -0 equal to +0.
INFINIOPS_HOST_DEVICE int32_t ArgmaxRank(float value) {
  int32_t bits;
  memcpy(&bits, &value, sizeof bits);
  const int32_t magnitude = bits & INT32_MAX;
  constexpr int32_t kInfinity = 0x7F800000;
  return magnitude > kInfinity ? INT32_MAX : bits < 0 ? -magnitude : magnitude;
}

INFINIOPS_HOST_DEVICE float ValueOfRank(int32_t rank) {
  const uint32_t bits = rank < 0 ? -static_cast<uint32_t>(rank) | 0x80000000 : rank;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace infiniops
