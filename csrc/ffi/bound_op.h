// One operator, bound and checked, and how a provider runs it.
//
// A `Provider` is made for each custom call from what it asks XLA for, and has:
//   Resource             that: a stream, or the thread pool.
//   kCapturable          whether its launches may be recorded and replayed.
//   Run(op, workspace)   calls its entry for the operator.
// One whose kernels overlap or fold also replaces the members of PlainProvider.
#pragma once

#include <string_view>

#include "build_options.h"
#include "ffi/binder.h"

namespace infiniops::ffi {

struct PlainProvider {
  // Whether it has Takes(fold), and a Run for the folds that it takes.
  static constexpr bool kFolds = false;

  void NoteWritten(const Tensor&) {}
};

// Code for a pruned operator is never instantiated, so nothing refers to its missing entry.
constexpr bool IsPruned(std::string_view name) {
  for (std::string_view pruned : build::kPrunedOperators) {
    if (pruned == name) return true;
  }
  return false;
}

template <class Op>
struct BoundOp {
  Op op;
  Tensor workspace;
  std::vector<Copy> copies;  // They come first.

  Status Bind(Binder& binder) {
    op.Bind(binder);
    INFINIOPS_TRY(binder.Finish(workspace));
    copies = binder.copies();
    return op.Validate();
  }

  template <class Provider>
  Status Run(Provider& provider) const {
    for (const Copy& copy : copies) {
      INFINIOPS_TRY(provider.Run(copy, {}));
      provider.NoteWritten(copy.out);
    }
    return op.empty() ? Status() : provider.Run(op, workspace);
  }
};

}  // namespace infiniops::ffi
