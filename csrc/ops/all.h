// Every operator's parameters. Each is a struct with:
//   kName       the operator's public name.
//   Bind        lists its outputs, operands and options, in the order of its Python `Operator`.
//   Validate    checks them. A provider's entry may rely on all that it checks.
//   empty       whether there is nothing to write. Entries are not called then.
#pragma once

#include "ops/argmax.h"
#include "ops/copy.h"
#include "ops/elementwise.h"
#include "ops/embedding.h"
#include "ops/flash_attn_backward.h"
#include "ops/flash_attn_varlen_func.h"
#include "ops/flash_attn_with_kvcache.h"
#include "ops/fused_add_rms_norm.h"
#include "ops/fused_experts.h"
#include "ops/gelu_and_mul.h"
#include "ops/gelu_tanh_and_mul.h"
#include "ops/gemm.h"
#include "ops/grouped_mm.h"
#include "ops/pick_tokens.h"
#include "ops/quantized_gemm.h"
#include "ops/reshape_and_cache_flash.h"
#include "ops/rms_norm.h"
#include "ops/rotary_embedding.h"
#include "ops/sample.h"
#include "ops/silu_and_mul.h"
#include "ops/topk_softmax.h"

namespace infiniops {

template <class... Ops>
struct OperatorList {
  template <class Op>
  using With = OperatorList<Ops..., Op>;
};

// Each of these has a custom call of its own.
using PublicOperators =
    OperatorList<Argmax, Copy, Embedding, FlashAttnBackward, FlashAttnVarlenFunc,
                 FlashAttnWithKvcache, FusedAddRmsNorm, FusedExperts, GeluAndMul, GeluTanhAndMul,
                 Gemm, GroupedMm, PickTokens, QuantizedGemm, ReshapeAndCacheFlash, RmsNorm,
                 RotaryEmbedding, Sample, SiluAndMul, TopkSoftmax>;

// What a run may hold.
using AllOperators = PublicOperators::With<Elementwise>;

}  // namespace infiniops
