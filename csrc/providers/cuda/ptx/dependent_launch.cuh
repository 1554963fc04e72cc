// Programmatic dependent launch, from sm_90 on. Before that, kernels never overlap.
#pragma once

namespace infiniops::cuda::ptx {

// Once every block has called this, a dependent kernel may start.
__device__ __forceinline__ void AllowNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before has ended and its writes can be seen.
__device__ __forceinline__ void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace infiniops::cuda::ptx
