// The CPU provider's entries. Each returns once its work is done, and gives the same bits on any
// number of threads.
#pragma once

#include "ops/all.h"
#include "providers/cpu/parallel.h"

namespace infiniops::cpu {

Status Run(const Argmax& op, const Context& context);
Status Run(const Copy& op, const Context& context);
Status Run(const Elementwise& op, const Context& context);
Status Run(const Embedding& op, const Context& context);
Status Run(const FlashAttnBackward& op, const Context& context);
Status Run(const FlashAttnVarlenFunc& op, const Context& context);
Status Run(const FlashAttnWithKvcache& op, const Context& context);
Status Run(const FusedAddRmsNorm& op, const Context& context);
Status Run(const FusedExperts& op, const Context& context);
Status Run(const GeluAndMul& op, const Context& context);
Status Run(const GeluTanhAndMul& op, const Context& context);
Status Run(const Gemm& op, const Context& context);
Status Run(const GroupedMm& op, const Context& context);
Status Run(const PickTokens& op, const Context& context);
Status Run(const QuantizedGemm& op, const Context& context);
Status Run(const ReshapeAndCacheFlash& op, const Context& context);
Status Run(const RmsNorm& op, const Context& context);
Status Run(const RotaryEmbedding& op, const Context& context);
Status Run(const Sample& op, const Context& context);
Status Run(const SiluAndMul& op, const Context& context);
Status Run(const TopkSoftmax& op, const Context& context);

}  // namespace infiniops::cpu
