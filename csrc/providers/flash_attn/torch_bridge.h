// Where our buffers meet torch: its tensors, its current stream, its results and its exceptions.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <vector>

#include "providers/flash_attn/plan.h"
#include "providers/flash_attn/provider.h"

namespace infiniops::flash_attn {

// The library's output and LSE come first.
using Results = std::vector<at::Tensor>;
// Its two kinds of optional parameter.
using Mutable = std::optional<at::Tensor>;
using Read = std::optional<const at::Tensor>;

// Runs `body` with `stream` as torch's current one. No exception leaves it.
Status OnTorchStream(cudaStream_t stream, const std::function<Status(const Context&)>& body);

// A view on torch's current device. It owns nothing.
at::Tensor Wrap(const Tensor& tensor);

inline Mutable WrapIfPresent(const Tensor& tensor) {
  return tensor.present ? Mutable(Wrap(tensor)) : std::nullopt;
}

// A mask as the library takes it. A causal mask is passed as PyTorch's callers pass it, since that
// picks the library's kernel.
struct Window {
  bool causal;
  int left, right;

  explicit Window(const AttentionOperator& op)
      : causal(op.window_right == 0),
        left(std::clamp<int64_t>(op.window_left, -1, INT32_MAX)),
        right(causal ? -1 : std::clamp<int64_t>(op.window_right, -1, INT32_MAX)) {}
};

Status CopyBack(const AttentionOperator& op, const Tensor& kinds, const Results& for_out,
                const Results& for_lse, const Context& context);

// Runs an operator's plan. `call` passes one of its calls to the library's function.
template <class Op, class Function, class Call>
Status RunPlan(const Op& op, cudaStream_t stream, Results (*call)(Function*, const Call&)) {
  const auto function = reinterpret_cast<Function*>(FunctionOf<Op>().address.load());
  if (function == nullptr) return Internal("flash-attn's function has not been linked");
  return OnTorchStream(stream, [&](const Context& context) {
    Plan<Call> plan;
    INFINIOPS_TRY(MakePlan(op, context, plan));
    if (plan.store) call(function, *plan.store);
    const Results for_lse = plan.lse ? call(function, *plan.lse) : Results();
    const Results for_out = plan.main ? call(function, *plan.main) : Results();
    return CopyBack(op, plan.kinds, for_out, plan.lse ? for_lse : for_out, context);
  });
}

}  // namespace infiniops::flash_attn
