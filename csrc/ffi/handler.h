// The one XLA handler, for any operator on any provider, and its export to Python.
//
// A `Provider` has:
//   Resource                       what it asks XLA for: a stream, or the thread pool.
//   kCapturable                    whether its launches may be recorded and replayed.
//   Run(op, resource, workspace)   calls its entry for the operator.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <exception>
#include <string_view>

#include "build_options.h"
#include "ffi/binder.h"
#include "ops/all.h"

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

template <class Provider, class Op, class Resource>
Status BindAndRun(Binder binder, Resource resource) try {
  Op op;
  Tensor workspace;
  op.Bind(binder);
  INFINIOPS_TRY(binder.Finish(workspace));
  INFINIOPS_TRY(op.Validate());
  for (const Copy& copy : binder.copies()) INFINIOPS_TRY(Provider::Run(copy, resource, workspace));
  return op.empty() ? Status() : Provider::Run(op, resource, workspace);
} catch (const std::exception& error) {
  return Internal(error.what());
}

template <class Provider, class Op>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  using Resource = typename xla::CtxDecoding<typename Provider::Resource>::Type;
  const auto call = [](Resource resource, xla::RemainingArgs arguments, xla::RemainingRets results,
                       xla::Dictionary attributes) {
    handler_calls.fetch_add(1, std::memory_order_relaxed);
    const Status status = BindAndRun<Provider, Op>({arguments, results, attributes}, resource);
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

constexpr bool IsPruned(std::string_view name) {
  for (std::string_view pruned : build::kPrunedOperators) {
    if (pruned == name) return true;
  }
  return false;
}

// A pruned operator's handler is never instantiated, so nothing refers to its missing entry.
template <class Provider, class Op>
void ExportHandler(nanobind::dict& handlers, nanobind::list& pruned) {
  if constexpr (IsPruned(Op::kName)) {
    pruned.append(Op::kName);
  } else {
    handlers[Op::kName] = nanobind::capsule(reinterpret_cast<void*>(&Handle<Provider, Op>));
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

}  // namespace infiniops::ffi
