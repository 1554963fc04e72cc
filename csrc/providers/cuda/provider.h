// The CUDA provider's entries. They launch on the context's stream, never allocate or
// synchronise, and read every length and index on the device, so a graph can replay them.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "ops/all.h"

namespace infiniops::cuda {

struct Device {
  int ordinal = 0;
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int l2_bytes = 0;
  // These follow the code that was built, not the card: PTX for sm_80 on an H100 has neither.
  bool dependent_launch = false;
  bool wgmma = false;
};

// Fails if this build has no code for the device.
Status CurrentDevice(Device& device);

struct Context {
  cudaStream_t stream;
  Tensor workspace;  // Bytes that arrive full of junk. plans.h says who needs how many.
  Device device;
  // If set, nothing is launched: this gets the dynamic shared bytes of each kernel instead.
  std::vector<int>* rehearsal = nullptr;
};

Status Run(const Argmax& op, const Context& context);
Status Run(const Copy& op, const Context& context);
Status Run(const Embedding& op, const Context& context);
Status Run(const FlashAttnVarlenFunc& op, const Context& context);
Status Run(const FlashAttnWithKvcache& op, const Context& context);
Status Run(const FusedAddRmsNorm& op, const Context& context);
Status Run(const Gemm& op, const Context& context);
Status Run(const ReshapeAndCacheFlash& op, const Context& context);
Status Run(const RmsNorm& op, const Context& context);
Status Run(const RotaryEmbedding& op, const Context& context);
Status Run(const Sample& op, const Context& context);
Status Run(const SiluAndMul& op, const Context& context);

}  // namespace infiniops::cuda
