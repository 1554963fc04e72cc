#include <map>
#include <mutex>

#include "providers/cuda/launch.cuh"

namespace infiniops::cuda {
namespace {

constexpr int kThreadsIfWgmma = 128;

// This kernel's attributes tell which code was loaded, since all kernels are built for the same
// architectures. No attribute tells sm_90a from sm_90, so its launch bound encodes that.
__global__ void __launch_bounds__(kCompilingWgmma ? kThreadsIfWgmma : kWarpSize) ProbeKernel() {}

Status Describe(Device& device) {
  const auto read = [&](int& value, cudaDeviceAttr attribute) {
    return Check(cudaDeviceGetAttribute(&value, attribute, device.ordinal),
                 "reading the GPU's limits");
  };
  INFINIOPS_TRY(read(device.sm_count, cudaDevAttrMultiProcessorCount));
  INFINIOPS_TRY(read(device.shared_bytes_per_sm, cudaDevAttrMaxSharedMemoryPerMultiprocessor));
  INFINIOPS_TRY(read(device.l2_bytes, cudaDevAttrL2CacheSize));
  INFINIOPS_TRY(read(device.window_bytes, cudaDevAttrMaxAccessPolicyWindowSize));
  cudaFuncAttributes probe;
  INFINIOPS_TRY(Check(cudaFuncGetAttributes(&probe, ProbeKernel),
                      "loading this build's kernels (`infiniops-jax info` says how to rebuild)"));
  device.dependent_launch = probe.ptxVersion >= 90;
  device.wgmma = probe.maxThreadsPerBlock == kThreadsIfWgmma;
  return {};
}

}  // namespace

Status CurrentDevice(Device& device) {
  static std::mutex mutex;
  static std::map<int, Device> described;

  INFINIOPS_TRY(Check(cudaGetDevice(&device.ordinal), "finding the current GPU"));
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = described.find(device.ordinal); found != described.end()) {
    device = found->second;
    return {};
  }
  INFINIOPS_TRY(Describe(device));
  described[device.ordinal] = device;
  return {};
}

}  // namespace infiniops::cuda
