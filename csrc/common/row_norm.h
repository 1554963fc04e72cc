// The p-norm of a row, as torch defines it, in steps that can be spread over threads.
#pragma once

#include <cmath>

#include "common/indexing.h"

namespace infiniops {

// A p-norm as a reduction: Combine a row's Terms in any order, beginning with Start, then Finish.
struct RowNorm {
  float p;

  INFINIOPS_HOST_DEVICE float Start() const { return p == -INFINITY ? INFINITY : 0.0f; }

  INFINIOPS_HOST_DEVICE float Term(float value) const {
    if (p == 2) return value * value;
    if (p == 0) return value != 0;
    return NeedsRoot() ? powf(fabsf(value), p) : fabsf(value);
  }

  INFINIOPS_HOST_DEVICE float Combine(float a, float b) const {
    if (fabsf(p) != INFINITY || a != a || b != b) return a + b;
    return p > 0 ? fmaxf(a, b) : fminf(a, b);
  }

  INFINIOPS_HOST_DEVICE float Finish(float total) const {
    if (p == 2) return sqrtf(total);
    return NeedsRoot() ? powf(total, 1 / p) : total;
  }

 private:
  INFINIOPS_HOST_DEVICE bool NeedsRoot() const { return p != 0 && p != 1 && fabsf(p) != INFINITY; }
};

}  // namespace infiniops
