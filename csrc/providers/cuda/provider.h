// The CUDA provider's entries. They launch on the context's stream, never allocate or
// synchronise, and read every length and index on the device, so a graph can replay them.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "folds/all.h"
#include "ops/all.h"

namespace infiniops::cuda {

// The facts about a GPU that launches depend on.
struct Device {
  int ordinal = 0;
  int sm_count = 0;
  int shared_bytes_per_sm = 0;
  int l2_bytes = 0;
  // These follow the code that was built, not the card: PTX for sm_80 on an H100 has neither.
  bool dependent_launch = false;
  bool wgmma = false;
  int window_bytes = 0;  // The most that a launch can give an L2 policy of their own.
};

// Fails if this build has no code for the device.
Status CurrentDevice(Device& device);

// A launch that a dry run lists, for tests on a machine with no GPU.
struct RecordedLaunch {
  int shared_bytes;
  bool dependent, reads_early;
};

// The state of one custom call. launch.cuh says how its kernels overlap.
struct Context {
  cudaStream_t stream;
  Tensor workspace;  // Bytes that arrive full of junk. plans.h says who needs how many.
  Device device;
  std::vector<Extent> written;  // By the operators before this one.
  mutable bool has_launched = false;
  mutable int streaming_launches = 0;              // See gemm/quantized/streaming.cuh.
  std::vector<RecordedLaunch>* dry_run = nullptr;  // If set, launches are only listed there.
};

Status Run(const Argmax& op, const Context& context);
Status Run(const Copy& op, const Context& context);
Status Run(const Elementwise& op, const Context& context);
Status Run(const Embedding& op, const Context& context);
Status Run(const FlashAttnBackward& op, const Context& context);
Status Run(const FlashAttnVarlenFunc& op, const Context& context);
Status Run(const FlashAttnWithKvcache& op, const Context& context);
Status Run(const FusedAddRmsNorm& op, const Context& context);
Status Run(const FusedExperts& op, const Context& context);
Status Run(const GeluAndMul& op, const Context& context);
Status Run(const GeluTanhAndMul& op, const Context& context);
Status Run(const Gemm& op, const Context& context);
Status Run(const GroupedMm& op, const Context& context);
Status Run(const PickTokens& op, const Context& context);
Status Run(const QuantizedGemm& op, const Context& context);
Status Run(const ReshapeAndCacheFlash& op, const Context& context);
Status Run(const RmsNorm& op, const Context& context);
Status Run(const RotaryEmbedding& op, const Context& context);
Status Run(const Sample& op, const Context& context);
Status Run(const SiluAndMul& op, const Context& context);
Status Run(const TopkSoftmax& op, const Context& context);

// A fold that the device does not take runs as its operators.
bool Takes(const AttentionFold& fold, const Device& device);
bool Takes(const ExpertsFold& fold, const Device& device);
bool Takes(const GemmFold& fold, const Device& device);
bool Takes(const NormFold& fold, const Device& device);
bool Takes(const QuantizedGemmFold& fold, const Device& device);
bool Takes(const RotaryFold& fold, const Device& device);
Status Run(const AttentionFold& fold, const Context& context);
Status Run(const ExpertsFold& fold, const Context& context);
Status Run(const GemmFold& fold, const Context& context);
Status Run(const NormFold& fold, const Context& context);
Status Run(const QuantizedGemmFold& fold, const Context& context);
Status Run(const RotaryFold& fold, const Context& context);

}  // namespace infiniops::cuda
