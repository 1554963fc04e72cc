// The CPU provider's extension module. It is built once for each instruction set, so that the
// linker can never hand one set's copy of an inline function to another.
#include <atomic>
#include <functional>

#include "ffi/handler.h"
#include "providers/cpu/provider.h"

namespace infiniops::ffi {
namespace {

// Lets tests see that a call was shared with another thread.
std::atomic<int64_t> helpers_scheduled{0};

struct CpuProvider : PlainProvider {
  using Resource = xla::ThreadPool;
  static constexpr bool kCapturable = false;

  xla::ThreadPool pool;

  explicit CpuProvider(xla::ThreadPool pool) : pool(pool) {}

  template <class Op>
  Status Run(const Op& op, const Tensor& /*workspace*/) {
    const auto schedule = [this](std::function<void()> task) {
      helpers_scheduled.fetch_add(1, std::memory_order_relaxed);
      pool.Schedule(std::move(task));
    };
    return cpu::Run(op, cpu::Context{pool.num_threads(), schedule});
  }
};

bool MachineHasAvx2() {
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

}  // namespace
}  // namespace infiniops::ffi

// The indirection expands the name before nanobind pastes it.
#define INFINIOPS_MODULE(name, variable) NB_MODULE(name, variable)

INFINIOPS_MODULE(INFINIOPS_MODULE_NAME, module) {
  using namespace infiniops;
  ffi::ExportAllHandlers<ffi::CpuProvider>(module);
  module.def("machine_has_avx2", ffi::MachineHasAvx2);
  module.def("helpers_scheduled", [] { return ffi::helpers_scheduled.load(); });
}
