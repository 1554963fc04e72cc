// How the products call Hopper's kernel for many rows, with or without a folded gate.
#pragma once

#include "providers/cuda/provider.h"

namespace infiniops::cuda::gemm::many_rows {

Status Multiply(const GemmFold& fold, const Context& context);

// On activations as they are.
Status MultiplyDecoded(const QuantizedGemmFold& fold, const Context& context);

// On activations that a first kernel rounds to fp8. That kernel can fold a norm.
bool RoundingTakesNorms(const QuantizedGemmFold& fold);
Status MultiplyRounded(const QuantizedGemmFold& fold, const Context& context);

}  // namespace infiniops::cuda::gemm::many_rows
