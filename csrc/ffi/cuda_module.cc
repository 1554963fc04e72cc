// The CUDA provider's extension module.
#include <nanobind/stl/vector.h>

#include "ffi/handler.h"
#include "providers/cuda/attention/backward/workspace.h"
#include "providers/cuda/grouped/workspace.h"
#include "providers/cuda/plans.h"
#include "providers/cuda/provider.h"

namespace infiniops::ffi {
namespace {

class CudaEntriesBase {
 public:
  static constexpr bool kFolds = true;

  template <class Op>
  Status Run(const Op& op, const Tensor& workspace) {
    INFINIOPS_TRY(device_status_);
    context_.workspace = workspace;
    return cuda::Run(op, context_);
  }

  template <class Fold>
  bool Takes(const Fold& fold) const {
    return device_status_.ok() && cuda::Takes(fold, context_.device);
  }

  void NoteWritten(const Tensor& tensor) { context_.written.push_back(tensor.extent()); }

 protected:
  cuda::Context context_ = {};
  Status device_status_;
};

struct CudaEntries : CudaEntriesBase {
  using Resource = xla::PlatformStream<cudaStream_t>;
  static constexpr bool kCapturable = true;

  explicit CudaEntries(cudaStream_t stream) {
    context_.stream = stream;
    device_status_ = cuda::CurrentDevice(context_.device);
  }
};

// Lets a test see, with no GPU, what the entries would launch on one that it describes.
struct DryRun : CudaEntriesBase {
  using Resource = xla::DeviceOrdinal;
  static constexpr bool kCapturable = false;

  static inline cuda::Device device;
  static inline std::vector<cuda::RecordedLaunch> launches;

  static void Start(int sm_count, int shared_bytes_per_sm, bool wgmma) {
    device = {0, sm_count, shared_bytes_per_sm, 32 << 20, wgmma, wgmma};
    launches.clear();
  }

  explicit DryRun(int32_t) {
    context_.device = device;
    context_.dry_run = &launches;
  }
};

}  // namespace
}  // namespace infiniops::ffi

NB_MODULE(_cuda, module) {
  using namespace infiniops;
  ffi::ExportAllHandlers<ffi::CudaEntries>(module);
  auto dry_run = module.def_submodule("dry_run");
  ffi::ExportAllHandlers<ffi::DryRun>(dry_run);
  dry_run.def("start", ffi::DryRun::Start);
  dry_run.def("launches", [] { return ffi::DryRun::launches; });
  nanobind::class_<cuda::RecordedLaunch>(dry_run, "Launch")
      .def_ro("shared_bytes", &cuda::RecordedLaunch::shared_bytes)
      .def_ro("dependent", &cuda::RecordedLaunch::dependent)
      .def_ro("reads_early", &cuda::RecordedLaunch::reads_early);
  module.attr("architectures") = INFINIOPS_CUDA_ARCHITECTURES;
  module.attr("cuda_version") = CUDART_VERSION;
  module.def("driver_cuda_version", [] {
    int version = 0;  // It stays 0 with no driver.
    cudaDriverGetVersion(&version);
    return version;
  });
  module.attr("gemm_few_rows") = cuda::kGemmFewRows;
  module.def("gemm_workspace_bytes", cuda::ManyRowsWorkspace::Bytes);
  module.def("quantized_gemm_workspace_bytes", [](int64_t rows, int64_t size_k, bool may_round) {
    return cuda::QuantizedWorkspace(rows, size_k, may_round).bytes;
  });
  module.attr("max_experts") = cuda::grouped::ExpertsWorkspace::kMaxExperts;
  module.def("grouped_mm_workspace_bytes", cuda::grouped::TableBytes::Of);
  module.def("experts_workspace_bytes",
             [](int64_t slots, int64_t experts, int64_t hidden, int64_t width) {
               return cuda::grouped::ExpertsWorkspace(slots, experts, hidden, width).bytes;
             });
  module.def("argmax_workspace_bytes", cuda::ArgmaxWorkspaceBytes);
  module.def("sample_workspace_bytes", cuda::SampleWorkspaceBytes);
  module.def("varlen_workspace_bytes",
             [](int64_t batch, int64_t tokens, int64_t max_queries, int64_t max_keys, int64_t heads,
                int64_t kv_heads, int64_t head_size) {
               return cuda::TaskBounds::OfPacked(batch, tokens, max_queries, max_keys, heads,
                                                 kv_heads, head_size)
                   .WorkspaceBytes();
             });
  module.def("backward_workspace_bytes",
             [](int64_t batch, int64_t queries, int64_t heads, int64_t keys, int64_t kv_heads,
                int64_t head_size, bool deterministic) {
               return cuda::attention::backward::WorkspaceLayout(batch, queries, heads, keys,
                                                                 kv_heads, head_size, deterministic)
                   .bytes;
             });
  module.def(
      "kvcache_workspace_bytes", [](int64_t batch, int64_t queries, int64_t heads, int64_t kv_heads,
                                    int64_t head_size, int64_t capacity, bool rotary) {
        return cuda::KvcachePlan(batch, queries, heads, kv_heads, head_size, capacity, rotary)
            .WorkspaceBytes();
      });
}
