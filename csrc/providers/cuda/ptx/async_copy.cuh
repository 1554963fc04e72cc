// cp.async: asynchronous copies from global to shared memory.
#pragma once

#include <cstdint>

namespace infiniops::cuda::ptx {

// The block's dynamic shared memory, aligned to 128 bytes.
__device__ __forceinline__ char* DynamicShared() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

// The same, aligned as TMA's and wgmma's swizzle needs.
__device__ __forceinline__ char* SwizzledShared() {
  extern __shared__ __align__(1024) char swizzled_shared[];
  return swizzled_shared;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

#define INFINIOPS_COPY_ASYNC(instruction)                       \
  asm volatile(                                                 \
      "{\n.reg .pred zeros, writes;\n"                          \
      "setp.ne.b32 zeros, %2, 0;\nsetp.ne.b32 writes, %3, 0;\n" \
      "@writes " instruction ", zeros;\n}" ::"r"(target),       \
      "l"(source), "r"(int{!wanted}), "r"(int{writes})          \
      : "memory")

// Starts a copy of 16 bytes, if it `writes` at all. If they are not `wanted`, it writes zeros and
// never touches `source`. Give it no eviction policy: ptxas 13.0 can make that an illegal
// instruction.
__device__ __forceinline__ void CopyAsync(uint32_t target, const void* source, bool wanted,
                                          bool writes = true) {
  INFINIOPS_COPY_ASYNC("cp.async.cg.shared.global.L2::128B [%0], [%1], 16");
}

// The same for 8 bytes, which cannot bypass the L1.
__device__ __forceinline__ void CopyHalfAsync(uint32_t target, const void* source, bool wanted,
                                              bool writes = true) {
  INFINIOPS_COPY_ASYNC("cp.async.ca.shared.global [%0], [%1], 8");
}

// The same for 4 bytes.
__device__ __forceinline__ void CopyWordAsync(uint32_t target, const void* source, bool wanted,
                                              bool writes = true) {
  INFINIOPS_COPY_ASYNC("cp.async.ca.shared.global [%0], [%1], 4");
}

#undef INFINIOPS_COPY_ASYNC

// Starts a copy of the first `bytes` of 16, and writes zeros for the rest.
__device__ __forceinline__ void CopySomeAsync(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

// Brings the 32-byte sector of `source` into the L1, by copying four of its bytes to `sink`, which
// nobody reads. The instruction `prefetch` measured slower.
__device__ __forceinline__ void PrefetchToL1(const void* source, uint32_t sink) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(sink), "l"(source));
}

// The same for a kernel that has no shared memory to spare.
__device__ __forceinline__ void PrefetchToL1(const void* source) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(source));
}

// It reads no value, so it may come before the wait for a kernel that writes there.
__device__ __forceinline__ void PrefetchToL2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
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

// The same for a number from 1 to `kMost` that is known only at run time.
template <int kMost>
__device__ __forceinline__ void WaitForCopies(int pending) {
  if constexpr (kMost > 1) {
    if (pending < kMost) return WaitForCopies<kMost - 1>(pending);
  }
  WaitForCopies<kMost>();
}

}  // namespace infiniops::cuda::ptx
