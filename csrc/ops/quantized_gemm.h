// gemm on a QuantizedWeight, and the packed layout of one.
//
//   octet   8 consecutive rows of the [width, K] weights.
//   cell    128 bytes: 16 for each row of an octet, which are 32 int4 or 16 fp8 values along K.
//           It is what `ldmatrix` and `wgmma` call a core matrix.
//   chunk   32 values along K, so one cell of int4 or two of fp8.
//
// A row's 16 bytes are four words, and word `t` has what lane `t` of a quad gives the tensor cores:
//   int4    value 8p + 2t + e of the cell is in nibble p + 4e, for p < 4 and e < 2.
//   fp8     value 8p + 2t + e of the cell is in byte 2p + e, for p < 2 and e < 2.
// Nibble 0 and byte 0 are the least significant. No fp8 value is a NaN unless its scale is one too.
#pragma once

#include "ops/product.h"

namespace infiniops {

// The weight is (value - zero) * scale. With `layer`, both arrays have a leading axis for it.
struct QuantizedGemm : Product {
  static constexpr const char* kName = "quantized_gemm";
  static constexpr int kOctetRows = 8, kChunkK = 32, kCellWords = 32, kCellBytes = 128;
  static constexpr int kDefaultZero = 8;  // Of int4. That of fp8 is 0.

  Tensor values;  // uint32 [octets, chunks, 32 for int4 or 64 for fp8].
  // Floats [octets, groups, 8]: a scale for each row. If int4 has zeros, they follow, to make 16.
  Tensor scales;
  bool rounds_activations = false;  // Whether a kernel may round each row of `a` to fp8.

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Output("out", out);
    bind.Input("a", a);
    bind.Input("values", values);
    bind.Input("scales", scales);
    bind.OptionalInput("c", c);
    bind.OptionalInput("layer", layer);
    bind.Option("alpha", alpha);
    bind.Option("beta", beta);
    bind.Option("rounds_activations", rounds_activations);
  }

  bool is_fp8() const { return values.shape[-1] == 2 * kCellWords; }
  bool has_zeros() const { return scales.shape[-1] == 2 * kOctetRows; }
  int64_t octets() const { return values.shape[-3]; }
  int64_t chunks() const { return values.shape[-2]; }
  int64_t groups() const { return scales.shape[-2]; }
  int64_t size_k() const { return chunks() * kChunkK; }

  // Chunk `i` is in group `i >> group_shift()`. A group is the whole row, or else 1, 2 or 4 chunks,
  // and then the last may be partial.
  static constexpr int kWholeRowShift = 31, kMaxGroupShift = 2;
  int group_shift() const {
    if (groups() == 1) return kWholeRowShift;
    int shift = 0;
    while (shift < kMaxGroupShift && CeilDiv(chunks(), 1 << shift) != groups()) ++shift;
    return shift;
  }

  Status Validate() const {
    const int rank = 3 + layer.present;
    INFINIOPS_TRY(ExpectFloats("a", a, 1));
    INFINIOPS_TRY(ExpectRank("values", values, rank, rank));
    INFINIOPS_TRY(ExpectFloats("scales", scales, rank, rank));
    INFINIOPS_TRY(Expect("layer", layer, DType::kInt32, {}));
    INFINIOPS_TRY(Expect("values", values, DType::kBytes4,
                         values.shape.DropLast().Append(kCellWords << is_fp8())));
    INFINIOPS_TRY(ExpectCountFits("K", size_k()));
    if (chunks() == 0 || a.shape[-1] != size_k()) {
      return InvalidArgument("`a` and `values` must agree on a summed axis that is not empty, got ",
                             a.shape, " and ", values.shape);
    }
    const Shape scales_shape = values.shape.DropLast(2)
                                   .Append(CeilDiv(chunks(), int64_t{1} << group_shift()))
                                   .Append(kOctetRows << (has_zeros() && !is_fp8()));
    INFINIOPS_TRY(Expect("scales", scales, scales.dtype, scales_shape));
    if (!HasDenseOctets(values) || !HasDenseOctets(scales)) {
      return InvalidArgument("each octet of `values` and `scales` must be contiguous");
    }
    return ExpectResult(a.shape.DropLast().Append(octets() * kOctetRows));
  }

 private:
  static bool HasDenseOctets(const Tensor& packed) {
    return packed.shape[-2] == 1 || packed.stride(-2) == packed.shape[-1];
  }
};

}  // namespace infiniops
