// Describes a gemm's operands to TMA, for both of Hopper's kernels.
#pragma once

#include "providers/cuda/tensor_map.cuh"

namespace infiniops::cuda::gemm {

// A box has 64 values along K, and 64 columns. Only [width, K] weights can have fewer.
inline TmaTensor TmaTensorOfWeights(const Gemm& op, int box_columns = 64) {
  const int64_t layers = op.layer.present ? op.b.shape[0] : 1, bytes = SizeOf(op.b.dtype);
  return {op.b.data,
          {op.b.shape[-1], op.b.shape[-2], layers, 1},
          {0, op.b.stride(-2) * bytes, op.b.stride(0) * bytes},
          {64, box_columns, 1, 1},
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B};
}

// A box has 128 bytes of each row, whatever the dtype.
inline TmaTensor TmaTensorOfActivations(const Tensor& a, int box_rows) {
  return {a.data,
          {a.shape[-1] * SizeOf(a.dtype) / 2, a.shape.DropLast().count(), 1, 1},
          {0, a.rows<char>().strides[0]},
          {64, box_rows, 1, 1},
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B};
}

}  // namespace infiniops::cuda::gemm
