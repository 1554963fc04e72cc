// The arithmetic of the sigmoid gates. A gemm may fold in that of silu_and_mul.
#pragma once

namespace infiniops::cuda {

// value * sigmoid(logit). Where exp overflows the quotient is a zero, which is right. The fast
// forms are some units off in float32's last place, far below a 16-bit type's.
template <class T>
__device__ __forceinline__ float TimesSigmoid(float value, float logit) {
  return sizeof(T) == 2 ? __fdividef(value, 1.0f + __expf(-logit)) : value / (1.0f + expf(-logit));
}

template <class T>
__device__ __forceinline__ float SiluTimes(float gate, float up) {
  return up * TimesSigmoid<T>(gate, gate);
}

}  // namespace infiniops::cuda
