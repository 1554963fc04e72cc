// The CPU provider's extension module. It is built once for each instruction set, so that the
// linker can never hand one set's copy of an inline function to another.
#include <nanobind/nanobind.h>

namespace infiniops::ffi {

void ExportCpuHandlers(nanobind::module_& module);  // Compiled once, in cpu_handlers.cc.

namespace {

// Those that this machine has, the fastest last.
nanobind::list InstructionSets() {
  nanobind::list sets;
  sets.append("baseline");
#ifdef __x86_64__
  // Every processor with these two also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.append("avx2");
  // Every processor with BW also has F, DQ and VL.
  if (!__builtin_cpu_supports("avx512bw")) return sets;
  sets.append("avx512");
  // AMD's BF16 instructions are faster than its float32 ones, and Intel's are slower.
  if (__builtin_cpu_supports("avx512bf16"))
    sets.insert(sets.size() - !__builtin_cpu_is("amd"), "avx512bf16");
#endif
  return sets;
}

}  // namespace
}  // namespace infiniops::ffi

// The indirection expands the name before nanobind pastes it.
#define INFINIOPS_MODULE(name, variable) NB_MODULE(name, variable)

INFINIOPS_MODULE(INFINIOPS_MODULE_NAME, module) {
  infiniops::ffi::ExportCpuHandlers(module);
  module.def("instruction_sets", infiniops::ffi::InstructionSets);
}
