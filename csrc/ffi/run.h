// Walks a run, the custom call that `fuse` makes, through a provider's entries.
//
// Its attributes:
//   steps     under "0", "1" and so on, what each operator's own call would have, and:
//               operator             its name.
//               arguments, results   how many views it has of each kind.
//               folds                whether it may share a kernel with the next step.
//   views     those of all steps, in order. See views.h.
//   aliases   pairs of an argument and the result that starts as its copy.
#pragma once

#include <string>
#include <variant>

#include "ffi/bound_op.h"
#include "ffi/views.h"
#include "folds/attention.h"
#include "folds/gemm.h"
#include "ops/all.h"

namespace infiniops::ffi {

template <class Provider, class Operators = AllOperators>
class RunWalker;

template <class Provider, class... Ops>
class RunWalker<Provider, OperatorList<Ops...>> {
 public:
  RunWalker(Provider& provider, const Operands& buffers) : provider_(provider), buffers_(buffers) {}

  Status Walk(xla::Dictionary attributes) {
    const auto steps = attributes.get<xla::Dictionary>("steps");
    const auto numbers = attributes.get<xla::Span<const int64_t>>("views");
    const auto aliases = attributes.get<xla::Span<const int64_t>>("aliases");
    if (!steps.has_value() || !numbers.has_value() || !aliases.has_value()) {
      return InvalidArgument("a run needs the attributes `steps`, `views` and `aliases`");
    }
    for (size_t pair = 0; pair + 1 < aliases->size(); pair += 2) {
      INFINIOPS_TRY(RestoreAlias((*aliases)[pair], (*aliases)[pair + 1]));
    }
    ViewReader views(buffers_, *numbers);
    for (size_t index = 0; index < steps->size(); ++index) {
      const auto step = steps->get<xla::Dictionary>(std::to_string(index));
      if (!step.has_value()) return InvalidArgument("step ", index, " is missing");
      bool folds = false;
      Status status = Bind(*step, views, folds);
      if (status.ok() && (!folds || index + 1 == steps->size())) status = RunPending();
      if (!status.ok()) return {status.code(), Concatenate("step ", index, ": ", status.message())};
    }
    return {};
  }

 private:
  // Every build has copy's entry, which a run needs for a view that an operator cannot take.
  template <class Op>
  static constexpr bool kHasEntry = std::is_same_v<Op, Copy> || !IsPruned(Op::kName);

  struct Pending {
    Operands operands;
    std::variant<BoundOp<Ops>...> step;
  };

  // A position among the pending operators, from which a fold takes them in order.
  struct Cursor {
    const std::vector<Pending>& pending;
    size_t next;
    Tensor workspace = {};  // Of the last one taken.

    template <class Op>
    const Op* Take() {
      const auto* step =
          next < pending.size() ? std::get_if<BoundOp<Op>>(&pending[next].step) : nullptr;
      if (!step || !step->copies.empty() || step->op.empty()) return nullptr;
      ++next, workspace = step->workspace;
      return &step->op;
    }
  };

  // XLA:GPU drops the alias of an operand that is a slice.
  Status RestoreAlias(int64_t argument, int64_t result) {
    if (!InRange(argument, buffers_.arguments.size()) ||
        !InRange(result, buffers_.results.size())) {
      return InvalidArgument("`aliases` must pair an operand with a result, got ", argument,
                             " and ", result);
    }
    const Copy copy{buffers_.arguments[argument], buffers_.results[result]};
    INFINIOPS_TRY(Expect("an aliased result", copy.out, copy.src.dtype, copy.src.shape));
    if (copy.src.data == copy.out.data || copy.empty()) return {};
    INFINIOPS_TRY(provider_.Run(copy, {}));
    provider_.NoteWritten(copy.out);
    return {};
  }

  Status Bind(xla::Dictionary attributes, ViewReader& views, bool& folds) {
    Pending& pending = pending_.emplace_back();
    Binder binder(pending.operands, attributes);
    std::string_view name;
    int64_t arguments = 0, results = 0;
    binder.Option("operator", name);
    binder.Option("arguments", arguments);
    binder.Option("results", results);
    binder.Option("folds", folds);
    INFINIOPS_TRY(views.Read(arguments, /*written=*/false, pending.operands.arguments));
    INFINIOPS_TRY(views.Read(results, /*written=*/true, pending.operands.results));
    Status status;
    const auto bind = [&](auto& step) { return status = step.Bind(binder), true; };
    if (!((name == Ops::kName && kHasEntry<Ops> &&
           bind(pending.step.template emplace<BoundOp<Ops>>())) ||
          ...)) {
      return InvalidArgument("`operator` must be one that this build has, got '", name, "'");
    }
    return status.ok() ? binder.ExpectApart() : status;
  }

  Status RunPending() {
    for (size_t first = 0, end = 0; first < pending_.size(); first = end) {
      INFINIOPS_TRY(TryFold<GemmFold>(first, end));
      if (end == first) INFINIOPS_TRY(TryFold<AttentionFold>(first, end));
      if (end == first) {
        INFINIOPS_TRY(
            std::visit([&](const auto& step) { return RunAlone(step); }, pending_[end++].step));
      }
      for (size_t done = first; done < end; ++done) {
        for (const Tensor& result : pending_[done].operands.results) provider_.NoteWritten(result);
      }
    }
    pending_.clear();
    return {};
  }

  // Moves `end` past the steps that it ran.
  template <class Fold>
  Status TryFold(size_t first, size_t& end) {
    if constexpr (Provider::kFolds && kHasEntry<typename Fold::Main>) {
      Cursor cursor{pending_, first};
      const std::optional<Fold> fold = Fold::Match(cursor);
      if (fold && provider_.Takes(*fold)) {
        end = cursor.next;
        return provider_.Run(*fold, cursor.workspace);
      }
    }
    return {};
  }

  template <class Op>
  Status RunAlone(const BoundOp<Op>& step) {
    if constexpr (!kHasEntry<Op>) {
      return Internal("a pruned operator was bound");
    } else {
      return step.Run(provider_);
    }
  }

  Provider& provider_;
  const Operands& buffers_;
  std::vector<Pending> pending_;  // Steps that may fold, bound and not yet run.
};

}  // namespace infiniops::ffi
