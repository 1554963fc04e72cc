// How gemm calls Hopper's kernel, with or without folded operators.
#pragma once

#include "providers/cuda/provider.h"

namespace infiniops::cuda::gemm::hopper {

// It answers for the many-row kernel too, which has the same needs and folds no norm.
bool Takes(const GemmFold& fold);
Status Multiply(const GemmFold& fold, const Context& context);

// For up to 32 rows, and with no norm.
Status Multiply(const QuantizedGemmFold& fold, const Context& context);

}  // namespace infiniops::cuda::gemm::hopper
