// The arithmetic of silu_and_mul, which a gemm may take on.
#pragma once

namespace infiniops::cuda {

// Where exp overflows the quotient is a zero, which is right. The fast forms are some units off in
// float32's last place, far below a 16-bit type's.
template <class T>
__device__ __forceinline__ float SiluTimes(float gate, float up) {
  return up *
         (sizeof(T) == 2 ? __fdividef(gate, 1.0f + __expf(-gate)) : gate / (1.0f + expf(-gate)));
}

}  // namespace infiniops::cuda
