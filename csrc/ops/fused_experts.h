#pragma once

#include "ops/gated_activation.h"
#include "ops/gemm.h"
#include "ops/quantized_gemm.h"

namespace infiniops {

// One projection of every expert. With `layer`, both arrays have one more leading axis.
struct ExpertMatrices {
  // Floats [experts, width, K]. With `scales`, each expert is packed as quantized_gemm.h describes.
  Tensor values, scales;

  bool is_quantized() const { return scales.present; }
  int matrix_rank() const { return is_quantized() ? 3 : 2; }
  int64_t experts() const { return values.shape[-matrix_rank() - 1]; }
  int64_t width() const {
    return is_quantized() ? values.shape[-3] * QuantizedGemm::kOctetRows : values.shape[-2];
  }
  int64_t size_k() const {
    return is_quantized() ? values.shape[-2] * QuantizedGemm::kChunkK : values.shape[-1];
  }

  // The product of `a` and the first expert of the first layer.
  Gemm DenseProduct(const Tensor& out, const Tensor& a) const {
    return {{out, a, {}, {}}, First(values), /*trans_a=*/false, /*trans_b=*/true};
  }
  QuantizedGemm QuantizedProduct(const Tensor& out, const Tensor& a) const {
    return {{out, a, {}, {}}, First(values), First(scales)};
  }

  Status Validate(const char* name, bool has_layer, DType dtype) const {
    const int outer = 1 + has_layer, rank = outer + matrix_rank();
    INFINIOPS_TRY(ExpectRank(name, values, rank, rank));
    if (is_quantized() &&
        (scales.rank() != rank || scales.shape.DropLast(3) != values.shape.DropLast(3))) {
      return InvalidArgument('`', name, "` and its scales must have the same experts, got ",
                             values.shape, " and ", scales.shape);
    }
    INFINIOPS_TRY(ExpectCountFits("each axis of an expert", std::max(width(), size_k())));
    const Tensor out = Tensor::Dense(nullptr, dtype, {width()});
    const Tensor a = Tensor::Dense(nullptr, dtype, {size_k()});
    const Status status =
        is_quantized() ? QuantizedProduct(out, a).Validate() : DenseProduct(out, a).Validate();
    return status.ok() ? status : InvalidArgument("an expert of `", name, "`: ", status.message());
  }

 private:
  Tensor First(const Tensor& stacked) const {
    Tensor matrix{true, stacked.data, stacked.dtype, {}};
    for (int axis = -matrix_rank(); axis < 0; ++axis) {
      matrix.strides[matrix.rank()] = stacked.stride(axis);
      matrix.shape = matrix.shape.Append(stacked.shape[axis]);
    }
    return matrix;
  }
};

// For each token, the sum over its slots of topk_weights * (w2[id] @ gated(w1[id] @ token)).
//
// The first product and the gate are each rounded to the dtype of `hidden_states`, and a kernel may
// round the second too. The sum is in float32, in an order that the routing of other tokens does
// not change. A slot whose id is kNoExpert adds nothing, whatever its weight. Any other id that is
// out of range makes its token's row NaN, and a `layer` that is out of range makes all rows NaN.
struct FusedExperts {
  static constexpr const char* kName = "fused_experts";
  static constexpr int kNoExpert = -1;

  Tensor out;                     // [tokens, hidden], in the dtype of `hidden_states` or float32.
  Tensor hidden_states;           // [tokens, hidden].
  ExpertMatrices w1, w2;          // Of [2 * width, hidden], gate first, and of [hidden, width].
  Tensor topk_weights, topk_ids;  // float32 and int32 [tokens, topk]. An id may repeat in a row.
  Tensor layer;
  int64_t activation_index = 0;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("hidden_states", hidden_states);
    bind.Input("w1", w1.values);
    bind.OptionalInput("w1_scales", w1.scales);
    bind.Input("w2", w2.values);
    bind.OptionalInput("w2_scales", w2.scales);
    bind.Input("topk_weights", topk_weights);
    bind.Input("topk_ids", topk_ids);
    bind.OptionalInput("layer", layer);
    bind.Option("activation", activation_index);
  }

  Activation activation() const { return static_cast<Activation>(activation_index); }
  int64_t tokens() const { return hidden_states.shape[0]; }
  int64_t hidden() const { return hidden_states.shape[1]; }
  int64_t topk() const { return topk_ids.shape[1]; }
  int64_t experts() const { return w1.experts(); }
  int64_t width() const { return w2.size_k(); }

  Status Validate() const {
    INFINIOPS_TRY(ExpectFloats("hidden_states", hidden_states, 2, 2));
    INFINIOPS_TRY(ExpectRank("topk_ids", topk_ids, 2, 2));
    INFINIOPS_TRY(Expect("topk_ids", topk_ids, DType::kInt32, {tokens(), topk()}));
    INFINIOPS_TRY(Expect("topk_weights", topk_weights, DType::kFloat32, topk_ids.shape));
    INFINIOPS_TRY(Expect("layer", layer, DType::kInt32, {}));
    INFINIOPS_TRY(w1.Validate("w1", layer.present, hidden_states.dtype));
    INFINIOPS_TRY(w2.Validate("w2", layer.present, hidden_states.dtype));
    if (w1.values.shape.DropLast(w1.matrix_rank()) != w2.values.shape.DropLast(w2.matrix_rank()) ||
        w1.width() != 2 * width() || w1.size_k() != hidden() || w2.width() != hidden() ||
        experts() == 0 || width() == 0) {
      return InvalidArgument("`w1` and `w2` must be one or more experts for `hidden_states` ",
                             hidden_states.shape, ", got ", w1.values.shape, " and ",
                             w2.values.shape);
    }
    if (!InRange(activation_index, static_cast<int64_t>(Activation::kGeluTanh) + 1)) {
      return InvalidArgument("`activation` must be 0, 1 or 2, got ", activation_index);
    }
    INFINIOPS_TRY(
        ExpectCountFits("the number of slots and experts", tokens() * topk() + experts()));
    const DType dtype = out.dtype == DType::kFloat32 ? out.dtype : hidden_states.dtype;
    return Expect("out", out, dtype, hidden_states.shape);
  }

  bool empty() const { return out.empty(); }
};

}  // namespace infiniops
