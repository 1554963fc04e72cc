// The thread fan-out.
#pragma once

#include "providers/cpu/provider.h"

namespace infiniops::cpu {

// Calls `body(begin, end)` on disjoint ranges that cover [0, items), and returns when all are done.
// `cost` is the elements that one item touches, roughly: cheap work stays on the calling thread.
Status ParallelFor(const Context& context, int64_t items, int64_t cost,
                   const std::function<void(int64_t, int64_t)>& body);

// Calls `body(item)` for each item.
template <class Body>
Status ForEach(const Context& context, int64_t items, int64_t cost, Body body) {
  return ParallelFor(context, items, cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
}

}  // namespace infiniops::cpu
