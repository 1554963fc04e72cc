// From a float32 sum to an element of gemm's result.
#pragma once

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::gemm {

template <class T>
struct Epilogue {
  Rows<char> out;
  bool out_is_float32;
  Rows<const T> bias;  // Its data is null if there is none.
  int64_t bias_step;
  float alpha, beta;

  static Epilogue Of(const Gemm& op) {
    const Tensor bias = op.beta == 0 ? Tensor{} : op.bias();
    return {op.out.rows<char>(),
            op.out.dtype == DType::kFloat32,
            bias.rows<const T>(),
            bias.present ? bias.stride(-1) : 0,
            op.alpha,
            op.beta};
  }

  __device__ __forceinline__ void Store(int row, int column, float sum) const {
    sum *= alpha;
    if (bias.data) sum += beta * static_cast<float>(bias[row][column * bias_step]);
    if (out_is_float32) {
      reinterpret_cast<float*>(out[row])[column] = sum;
    } else {
      reinterpret_cast<T*>(out[row])[column] = static_cast<T>(sum);
    }
  }
};

}  // namespace infiniops::cuda::gemm
