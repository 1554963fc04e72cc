// The CUDA provider's extension module.
#include <nanobind/stl/vector.h>

#include "ffi/handler.h"
#include "providers/cuda/plans.h"
#include "providers/cuda/provider.h"

namespace infiniops::ffi {
namespace {

struct CudaProvider {
  using Resource = xla::PlatformStream<cudaStream_t>;
  static constexpr bool kCapturable = true;

  template <class Op>
  static Status Run(const Op& op, cudaStream_t stream, const Tensor& workspace) {
    cuda::Context context{stream, workspace};
    INFINIOPS_TRY(cuda::CurrentDevice(context.device));
    return cuda::Run(op, context);
  }
};

// Lets a test see, with no GPU, what the entries would launch on one that it describes.
struct Rehearsal {
  using Resource = xla::DeviceOrdinal;
  static constexpr bool kCapturable = false;

  static inline cuda::Device device;
  static inline std::vector<int> shared_bytes;

  static void Start(int multiprocessors, int shared_bytes_per_multiprocessor, bool wgmma) {
    device = {0, multiprocessors, shared_bytes_per_multiprocessor, 32 << 20, wgmma, wgmma};
    shared_bytes.clear();
  }

  template <class Op>
  static Status Run(const Op& op, int32_t, const Tensor& workspace) {
    return cuda::Run(op, cuda::Context{nullptr, workspace, device, &shared_bytes});
  }
};

}  // namespace
}  // namespace infiniops::ffi

NB_MODULE(_cuda, module) {
  using namespace infiniops;
  ffi::ExportHandlers<ffi::CudaProvider>(module, AllOperators{});
  auto rehearsal = module.def_submodule("rehearsal");
  ffi::ExportHandlers<ffi::Rehearsal>(rehearsal, AllOperators{});
  rehearsal.def("start", ffi::Rehearsal::Start);
  rehearsal.def("shared_bytes", [] { return ffi::Rehearsal::shared_bytes; });
  module.attr("architectures") = INFINIOPS_CUDA_ARCHITECTURES;
  module.attr("gemm_max_rows") = cuda::kGemmMaxRows;
  module.def("argmax_workspace_bytes", cuda::ArgmaxWorkspaceBytes);
  module.def("sample_workspace_bytes", cuda::SampleWorkspaceBytes);
  module.def("varlen_workspace_bytes",
             [](int64_t batch, int64_t tokens, int64_t max_queries, int64_t max_keys, int64_t heads,
                int64_t kv_heads, int64_t head_size) {
               return cuda::TaskBounds::OfPacked(batch, tokens, max_queries, max_keys, heads,
                                                 kv_heads, head_size)
                   .WorkspaceBytes();
             });
  module.def(
      "kvcache_workspace_bytes", [](int64_t batch, int64_t queries, int64_t heads, int64_t kv_heads,
                                    int64_t head_size, int64_t capacity, bool rotary) {
        return cuda::KvcachePlan(batch, queries, heads, kv_heads, head_size, capacity, rotary)
            .WorkspaceBytes();
      });
}
