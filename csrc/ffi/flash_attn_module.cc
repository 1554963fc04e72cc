// The extension module of the provider that calls an installed FlashAttention-2.
#include "ffi/handler.h"
#include "providers/flash_attn/provider.h"

namespace infiniops::ffi {
namespace {

struct FlashAttnEntries : PlainProvider {
  using Resource = xla::PlatformStream<cudaStream_t>;
  // A replay would use addresses that torch has freed since.
  static constexpr bool kCapturable = false;

  cudaStream_t stream;

  explicit FlashAttnEntries(cudaStream_t stream) : stream(stream) {}

  template <class Op>
  Status Run(const Op& op, const Tensor& /*workspace*/) {
    return flash_attn::Run(op, stream);
  }
};

template <class Op>
void ExportFunction(nanobind::dict& functions) {
  if constexpr (!IsPruned(Op::kName)) {
    functions[Op::kName] =
        nanobind::cast(&flash_attn::FunctionOf<Op>(), nanobind::rv_policy::reference);
  }
}

template <class... Ops>
void Export(nanobind::module_& module) {
  using flash_attn::LinkedFunction;
  nanobind::class_<LinkedFunction>(module, "LinkedFunction")
      .def_prop_ro("mangled_type", [](const LinkedFunction& self) { return self.declared.name(); })
      .def("link", [](LinkedFunction& self, uintptr_t address) {
        self.address = reinterpret_cast<void*>(address);
      });
  nanobind::dict functions;
  (ExportFunction<Ops>(functions), ...);
  module.attr("functions") = functions;
  ExportHandlers<FlashAttnEntries>(module, OperatorList<Ops...>{});
}

}  // namespace
}  // namespace infiniops::ffi

NB_MODULE(_flash_attn, module) {
  using namespace infiniops;
  ffi::Export<FlashAttnVarlenFunc, FlashAttnWithKvcache>(module);
}
