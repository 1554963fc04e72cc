// cp.async: global to shared memory, past the registers.
#pragma once

#include <cstdint>

namespace infiniops::cuda::ptx {

// The block's dynamic shared memory, aligned to 128 bytes.
__device__ __forceinline__ char* DynamicShared() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes. If not `wanted`, it writes zeros and never touches `source`.
__device__ __forceinline__ void CopyAsync(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// The same for 8 bytes, which cannot bypass the L1.
__device__ __forceinline__ void CopyHalfAsync(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 8 : 0)
               : "memory");
}

// Closes this thread's copies since the last commit into a group. A group may be empty.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's newest `kPending` groups. Others need a barrier to see them.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace infiniops::cuda::ptx
