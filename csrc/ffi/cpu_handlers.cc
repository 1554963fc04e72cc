// The CPU provider's handlers. They have no vector code, so every instruction set shares them.
#include <atomic>
#include <functional>

#include "ffi/handler.h"
#include "providers/cpu/provider.h"

namespace infiniops::ffi {
namespace {

// Lets tests see that a call ran on more than one thread.
std::atomic<int64_t> helpers_scheduled{0};

struct CpuEntries : PlainProvider {
  using Resource = xla::ThreadPool;
  static constexpr bool kCapturable = false;

  const cpu::Context context;

  explicit CpuEntries(xla::ThreadPool pool)
      : context(pool.num_threads(), [pool](std::function<void()> task) mutable {
          helpers_scheduled.fetch_add(1, std::memory_order_relaxed);
          pool.Schedule(std::move(task));
        }) {}

  template <class Op>
  Status Run(const Op& op, const Tensor& /*workspace*/) {
    return cpu::Run(op, context);
  }
};

}  // namespace

void ExportCpuHandlers(nanobind::module_& module) {
  ExportAllHandlers<CpuEntries>(module);
  module.def("helpers_scheduled", [] { return helpers_scheduled.load(); });
}

}  // namespace infiniops::ffi
