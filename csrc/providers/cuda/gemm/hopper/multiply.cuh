// How gemm calls Hopper's kernel, with or without folded operators.
#pragma once

#include "providers/cuda/provider.h"

namespace infiniops::cuda::gemm::hopper {

bool Takes(const GemmFold& fold);
Status Multiply(const GemmFold& fold, const Context& context);

}  // namespace infiniops::cuda::gemm::hopper
