// Parallel loops on XLA's thread pool.
#pragma once

#include <functional>
#include <memory>

#include "common/status.h"

namespace infiniops::cpu {

// The threads of one custom call. They come from XLA's pool: a second pool would fight it for the
// cores. Between the operators of a run they stay awake.
class Context {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t, int64_t)>;

  Context(int64_t threads, Schedule schedule);
  Context(const Context&) = delete;
  ~Context();

  // Calls `body(begin, end)` on disjoint ranges that cover [0, items), and returns when all are
  // done. `cost` is roughly how many elements one item touches, and cheap work stays on this
  // thread. Ranges start long and shrink, so that threads end together. With `uneven` items, all
  // are short.
  Status Distribute(int64_t items, int64_t cost, bool uneven, const Body& body) const;

 private:
  class Team;

  const int64_t threads_;
  const Schedule schedule_;
  const std::shared_ptr<Team> team_;  // A helper that starts late outlives the call.
};

inline Status ParallelFor(const Context& context, int64_t items, int64_t cost,
                          const Context::Body& body) {
  return context.Distribute(items, cost, /*uneven=*/false, body);
}

// Calls `body(item)` for each item.
template <class Body>
Status ForEach(const Context& context, int64_t items, int64_t cost, Body body,
               bool uneven = false) {
  return context.Distribute(items, cost, uneven, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) body(item);
  });
}

}  // namespace infiniops::cpu
