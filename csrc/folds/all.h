// The folds: several operators that a provider may run as one kernel.
//
// infiniops_jax/fusion/folds.py decides which steps belong together, gives each its role, and knows
// which values nothing else reads. Here, each fold is a struct with:
//   Main    the operator whose entry holds the kernel.
//   Bind    lists its operators by role.
//   Check   says whether the operands really connect as the kernel assumes.
// The run has checked that no step writes what an earlier step of the fold reads.
#pragma once

#include "folds/attention.h"
#include "folds/experts.h"
#include "folds/gemm.h"
#include "folds/norm.h"
#include "folds/rotary.h"

namespace infiniops {

template <class... Folds>
struct FoldList {};

using AllFolds =
    FoldList<GemmFold, QuantizedGemmFold, AttentionFold, RotaryFold, NormFold, ExpertsFold>;

}  // namespace infiniops
