// The one XLA handler, for any operator or run on any provider, and its export to Python.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <exception>
#include <type_traits>

#include "ffi/run.h"

namespace infiniops::ffi {

// Lets tests and benchmarks see that a replayed graph calls no handler.
inline std::atomic<int64_t> handler_calls{0};

inline xla::ErrorCode ToXla(Status::Code code) {
  switch (code) {
    case Status::Code::kInvalidArgument:
      return xla::ErrorCode::kInvalidArgument;
    case Status::Code::kResourceExhausted:
      return xla::ErrorCode::kResourceExhausted;
    default:
      return xla::ErrorCode::kInternal;
  }
}

// The tag of the custom call that has several operators, used in place of an operator.
struct WholeRun {
  static constexpr const char* kName = "run";
};

template <class Provider, class Op, class Resource>
Status BindAndRun(Resource resource, xla::RemainingArgs arguments, xla::RemainingRets results,
                  xla::Dictionary attributes) try {
  Operands operands;
  INFINIOPS_TRY(operands.Read(arguments, results));
  Provider provider(resource);
  if constexpr (std::is_same_v<Op, WholeRun>) {
    return RunWalker<Provider>(provider, operands).Walk(attributes);
  } else {
    Binder binder(operands, attributes);
    BoundOp<Op> step;
    INFINIOPS_TRY(step.Bind(binder));
    return step.Run(provider);
  }
} catch (const std::exception& error) {
  return Internal(error.what());
}

template <class Provider, class Op>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  using Resource = typename xla::CtxDecoding<typename Provider::Resource>::Type;
  const auto call = [](Resource resource, xla::RemainingArgs arguments, xla::RemainingRets results,
                       xla::Dictionary attributes) {
    handler_calls.fetch_add(1, std::memory_order_relaxed);
    const Status status = BindAndRun<Provider, Op>(resource, arguments, results, attributes);
    if (status.ok()) return xla::Error::Success();
    return xla::Error(ToXla(status.code()), Concatenate(Op::kName, ": ", status.message()));
  };
  static auto* const handler = [&] {
    auto binding =
        xla::Ffi::Bind().Ctx<typename Provider::Resource>().RemainingArgs().RemainingRets().Attrs();
    // The CUDA plugin refuses traits that come from Python, so they are set here.
    return (Provider::kCapturable ? binding.To(call, {xla::Traits::kCmdBufferCompatible})
                                  : binding.To(call))
        .release();
  }();
  return handler->Call(frame);
}

template <class Provider, class Op>
nanobind::capsule HandlerOf() {
  return nanobind::capsule(reinterpret_cast<void*>(&Handle<Provider, Op>));
}

template <class Provider, class Op>
void ExportHandler(nanobind::dict& handlers, nanobind::list& pruned) {
  if constexpr (IsPruned(Op::kName)) {
    pruned.append(Op::kName);
  } else {
    handlers[Op::kName] = HandlerOf<Provider, Op>();
  }
}

template <class Provider, class... Ops>
void ExportHandlers(nanobind::module_& module, OperatorList<Ops...>) {
  nanobind::dict handlers, options;
  nanobind::list pruned;
  (ExportHandler<Provider, Ops>(handlers, pruned), ...);
  for (const auto& [name, value] : build::kGivenOptions) options[name] = value;
  module.attr("handlers") = handlers;
  module.attr("pruned") = pruned;
  module.attr("build_options") = options;
  module.attr("jaxlib_version") = INFINIOPS_JAXLIB_VERSION;
  module.attr("max_rank") = kMaxOperandRank;
  module.def("handler_calls", [] { return handler_calls.load(); });
}

// For a provider that has every operator, and so has runs.
template <class Provider>
void ExportAllHandlers(nanobind::module_& module) {
  ExportHandlers<Provider>(module, PublicOperators{});
  module.attr("run_handler") = HandlerOf<Provider, WholeRun>();
}

}  // namespace infiniops::ffi
