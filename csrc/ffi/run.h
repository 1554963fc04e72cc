// Walks a run, the custom call that `fuse` makes, through a provider's entries.
//
// Its attributes:
//   steps     under "0", "1" and so on, what each operator's own call would have, and:
//               operator             its name.
//               arguments, results   how many views it has of each kind.
//               folds                whether it may share a kernel with the next step.
//               role                 its part in that kernel, if it has one. See folds/all.h.
//               is_private           set if only the next step reads its first result, and once.
//   views     those of all steps, in order. See views.h.
//   aliases   pairs of an argument and the result that starts as its copy.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "ffi/bound_op.h"
#include "ffi/views.h"
#include "folds/all.h"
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
    std::string_view role;
    bool is_private = false;
  };

  // Gives a fold the operators of some consecutive steps.
  struct Roles {
    const Pending *first, *end;
    int64_t taken = 0;
    bool lacks_one = false;
    Tensor workspace = {};  // At most one operator of a fold has one.

    template <class Op>
    void Optional(std::string_view role, std::optional<Op>& op) {
      if (const Op* found = Take<Op>(role)) op = *found;
    }

    template <class Op>
    void Required(std::string_view role, Op& op) {
      const Op* found = Take<Op>(role);
      if (found) op = *found;
      lacks_one |= !found;
    }

    bool IsPrivate(std::string_view role) const {
      return std::any_of(first, end,
                         [&](const Pending& each) { return each.role == role && each.is_private; });
    }

    bool AreAllFilled() const { return !lacks_one && taken == end - first; }

    template <class Op>
    const Op* Take(std::string_view role) {
      const Pending* pending =
          std::find_if(first, end, [&](const Pending& each) { return each.role == role; });
      if (pending == end) return nullptr;
      const auto take = [&](const auto& step) -> const Op* {
        if constexpr (std::is_base_of_v<Op, decltype(step.op)>) {
          if (!step.copies.empty() || step.op.empty()) return nullptr;
          if (step.workspace.present) workspace = step.workspace;
          return ++taken, &step.op;
        } else {
          return nullptr;
        }
      };
      return std::visit(take, pending->step);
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
    binder.OptionWithDefault("role", pending.role);
    binder.Flag("is_private", pending.is_private);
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

  // Each kernel takes as many of the remaining steps as the provider can fold.
  Status RunPending() {
    for (size_t first = 0, end; first < pending_.size(); first = end) {
      std::optional<Status> status;
      for (end = pending_.size(); end > first + 1; --end) {
        if ((status = TryFolds(first, end, AllFolds{}))) break;
      }
      if (!status) {
        status = std::visit([&](const auto& step) { return RunAlone(step); }, pending_[first].step);
      }
      INFINIOPS_TRY(*status);
      for (size_t done = first; done < end; ++done) {
        for (const Tensor& result : pending_[done].operands.results) provider_.NoteWritten(result);
      }
    }
    pending_.clear();
    return {};
  }

  // Nothing, if no fold ran these steps.
  template <class... Folds>
  std::optional<Status> TryFolds(size_t first, size_t end, FoldList<Folds...>) {
    std::optional<Status> status;
    if (Provider::kFolds && !OverwritesEarlierOperand(first, end)) {
      static_cast<void>(((status = TryFold<Folds>(first, end)) || ...));
    }
    return status;
  }

  template <class Fold>
  std::optional<Status> TryFold([[maybe_unused]] size_t first, [[maybe_unused]] size_t end) {
    if constexpr (Provider::kFolds && kHasEntry<typename Fold::Main>) {
      Roles roles{pending_.data() + first, pending_.data() + end};
      Fold fold;
      fold.Bind(roles);
      if (roles.AreAllFilled() && fold.Check() && provider_.Takes(fold)) {
        return provider_.Run(fold, roles.workspace);
      }
    }
    return {};
  }

  // Within one kernel, such a write would race with the read.
  bool OverwritesEarlierOperand(size_t first, size_t end) const {
    for (size_t writer = first + 1; writer < end; ++writer) {
      for (const Tensor& result : pending_[writer].operands.results) {
        const Extent written = result.extent();
        for (size_t reader = first; reader < writer; ++reader) {
          for (const Tensor& argument : pending_[reader].operands.arguments) {
            if (written.Overlaps(argument.extent())) return true;
          }
        }
      }
    }
    return false;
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
