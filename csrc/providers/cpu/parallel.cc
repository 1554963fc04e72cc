// Waking a thread takes under 1 us on an idle machine and 100 us on a busy one. So the caller works
// too, pieces are claimed from a counter, and nobody waits for a helper that has not started.
#include "providers/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

namespace infiniops::cpu {
namespace {

constexpr int64_t kPieceCost = 32 * 1024;  // A few microseconds.

// Outlives the call if a helper starts late. It then claims nothing, and never touches `body`.
struct Job {
  const std::function<void(int64_t, int64_t)>* body;
  int64_t items, piece;
  std::atomic<int64_t> claimed{0}, finished{0};
  std::atomic<bool> out_of_memory{false};

  void Work() {
    for (int64_t begin; (begin = claimed.fetch_add(piece)) < items;) {
      const int64_t end = std::min(begin + piece, items);
      try {
        (*body)(begin, end);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      finished.fetch_add(end - begin);
    }
  }
};

}  // namespace

Status ParallelFor(const Context& context, int64_t items, int64_t cost,
                   const std::function<void(int64_t, int64_t)>& body) {
  const auto job = std::make_shared<Job>();
  job->body = &body;
  job->items = items;
  job->piece = CeilDiv(kPieceCost, std::max<int64_t>(cost, 1));
  const int64_t workers = std::min(context.threads, CeilDiv(items, job->piece));
  for (int64_t helper = 1; helper < workers; ++helper) context.schedule([job] { job->Work(); });
  job->Work();
  while (job->finished.load() < items) std::this_thread::yield();
  return job->out_of_memory ? Internal("out of host memory") : Status();
}

}  // namespace infiniops::cpu
