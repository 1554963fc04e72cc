// Describes a gemm's operands to TMA, for both of Hopper's kernels.
#pragma once

#include "providers/cuda/tensor_map.cuh"

namespace infiniops::cuda::gemm {

// Adds the axes that `array` has before those of one matrix: layers, experts, or both.
inline TmaTensor Stacked(TmaTensor matrix, const Tensor& array, int matrix_rank) {
  for (int axis = array.rank() - matrix_rank - 1, own = 2; axis >= 0; --axis, ++own) {
    matrix.sizes[own] = array.shape[axis];
    matrix.byte_strides[own] = array.stride(axis) * SizeOf(array.dtype);
  }
  return matrix;
}

// A box has 64 values along K, and 64 columns. Only [width, K] weights can have fewer.
inline TmaTensor TmaTensorOfWeights(const Gemm& op, int box_columns = 64) {
  return Stacked({op.b.data,
                  {op.b.shape[-1], op.b.shape[-2], 1, 1},
                  {0, op.b.stride(-2) * SizeOf(op.b.dtype)},
                  {64, box_columns, 1, 1},
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
                 op.b, 2);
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
