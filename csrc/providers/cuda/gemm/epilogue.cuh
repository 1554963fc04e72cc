// From a float32 sum to an element of gemm's result.
#pragma once

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::gemm {

// The last step of every gemm kernel: applies alpha, beta and the bias, and stores the result.
template <class T>
struct Epilogue {
  Rows<char> out;
  bool out_is_float32;
  Rows<const T> bias;  // Its data is null if there is none.
  int64_t bias_step;
  float alpha, beta;

  static Epilogue Of(const Product& op) {
    const Tensor bias = op.beta == 0 ? Tensor{} : op.bias();
    return {op.out.rows<char>(),
            op.out.dtype == DType::kFloat32,
            bias.rows<const T>(),
            bias.present ? bias.stride(-1) : 0,
            op.alpha,
            op.beta};
  }

  __device__ __forceinline__ const T* BiasOf(int row) const {
    return bias.data ? bias[row] : nullptr;
  }

  __device__ __forceinline__ float Finish(const T* row_bias, int column, float sum) const {
    sum *= alpha;
    if (row_bias) sum += beta * static_cast<float>(row_bias[column * bias_step]);
    return sum;
  }

  __device__ __forceinline__ void Put(char* out_row, int column, float value) const {
    if (out_is_float32) {
      reinterpret_cast<float*>(out_row)[column] = value;
    } else {
      reinterpret_cast<T*>(out_row)[column] = static_cast<T>(value);
    }
  }

  __device__ __forceinline__ void Store(int row, int column, float sum) const {
    Put(out[row], column, Finish(BiasOf(row), column, sum));
  }
};

}  // namespace infiniops::cuda::gemm
