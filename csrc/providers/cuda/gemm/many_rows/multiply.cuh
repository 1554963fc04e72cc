// How gemm calls Hopper's kernel for many rows, with or without a folded gate.
#pragma once

#include "providers/cuda/provider.h"

namespace infiniops::cuda::gemm::many_rows {

Status Multiply(const GemmFold& fold, const Context& context);

}  // namespace infiniops::cuda::gemm::many_rows
