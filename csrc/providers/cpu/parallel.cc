// Waking a thread takes under 1 us on an idle machine and 100 us on a busy one. So the caller works
// too, ranges are claimed from a counter, and nobody waits for a helper that has not started.
#include "providers/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <new>

#include "common/indexing.h"
#include "providers/cpu/wait.h"

namespace infiniops::cpu {
namespace {

constexpr int64_t kMinRangeCost = 16 * 1024;  // A few microseconds.

// How long a helper waits for the next operator before it gives its thread back to XLA.
constexpr std::chrono::microseconds kIdleTimeout{200};

}  // namespace

// The work queue of one custom call, which the caller and its helper threads take ranges from. Item
// numbers continue from one loop to the next. So a claim can succeed only within the current loop,
// and that loop's body stays alive until the claimed range is finished.
class Context::Team {
 public:
  std::atomic<int64_t> helpers{0};  // Scheduled, and not yet gone.
  std::atomic<bool> dismissed{false};

  void Post(int64_t items, int64_t min_range, int64_t parts, const Body& body) {
    body_ = &body;
    first_ = end_.load(std::memory_order_relaxed);
    min_range_.store(min_range, std::memory_order_relaxed);
    parts_.store(parts, std::memory_order_relaxed);
    end_.store(first_ + items, std::memory_order_release);
  }

  Status Complete() {
    Work();
    WaitUntil([&] { return finished_ == end_; });
    return out_of_memory_ ? Internal("out of host memory") : Status();
  }

  void Help() {
    for (bool called = true; called; Work()) {
      const auto deadline = std::chrono::steady_clock::now() + kIdleTimeout;
      WaitUntil([&] {
        return (called = claimed_ < end_) || dismissed ||
               std::chrono::steady_clock::now() > deadline;
      });
    }
    --helpers;
  }

 private:
  void Work() {
    for (int64_t begin = claimed_, left; (left = end_ - begin) > 0;) {
      const int64_t count = std::min(left, std::max<int64_t>(min_range_, left / parts_));
      if (!claimed_.compare_exchange_weak(begin, begin + count)) continue;
      try {
        (*body_)(begin - first_, begin - first_ + count);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      finished_ += count;
      begin = claimed_;
    }
  }

  const Body* body_ = nullptr;
  int64_t first_ = 0;
  std::atomic<int64_t> min_range_{1}, parts_{1}, end_{0}, claimed_{0}, finished_{0};
  std::atomic<bool> out_of_memory_{false};
};

Context::Context(int64_t threads, Schedule schedule)
    : threads_(threads), schedule_(std::move(schedule)), team_(std::make_shared<Team>()) {}

Context::~Context() { team_->dismissed = true; }

Status Context::Distribute(int64_t items, int64_t cost, bool uneven, const Body& body) const {
  const int64_t min_range = CeilDiv(kMinRangeCost, std::max<int64_t>(cost, 1));
  const int64_t workers = std::min(threads_, items / min_range);
  if (workers <= 1) {
    if (items > 0) body(0, items);
    return {};
  }
  // Before the job is posted: scheduling may throw, and `body` must outlive its last range.
  for (int64_t present = 1 + team_->helpers; present < workers; ++present) {
    ++team_->helpers;
    schedule_([team = team_] { team->Help(); });
  }
  team_->Post(items, min_range, uneven ? items : 2 * workers, body);
  return team_->Complete();
}

}  // namespace infiniops::cpu
