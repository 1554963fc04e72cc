// Sampling in two kernels. The first uses the whole GPU to find the best token and the mass of each
// chunk of logits. The second draws with one block for each row. Without top-k and top-p it needs
// only those summaries to draw a chunk.
#include "providers/cuda/plans.h"
#include "providers/cuda/sample/row.cuh"

namespace infiniops::cuda {
namespace {

using namespace sampling;

static_assert(sizeof(ChunkSummary) == kSampleSummaryBytes);

// The parameters of both kernels.
template <class T>
struct SampleParams {
  Rows<const T> logits;
  SampleRows rows;
  ChunkSummary* summaries;  // [rows, chunks]
  int vocabulary;
  SummaryGrid grid;
  EarlyReads early;  // Of the key and the options.
};

template <class T>
__global__ void __launch_bounds__(SummaryGrid::kWarps* kWarpSize)
    SummaryKernel(const __grid_constant__ SampleParams<T> params) {
  params.early.Begin();
  ptx::WaitForPreviousKernel();
  const int64_t row = params.grid.Row();
  const T* logits = params.logits[row];
  const float scale = SampleOptions::Scale(*params.rows.temperature[row]);
  params.grid.ForOwnChunks([&](int chunk) {
    const ChunkSummary summary = WarpLogits(logits, params.vocabulary, chunk).Summary(scale);
    if (Lane() == 0) params.summaries[row * params.grid.chunks + chunk] = summary;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    DrawKernel(const __grid_constant__ SampleParams<T> params) {
  params.early.Begin();
  const int64_t index = blockIdx.x;
  const SampleOptions options = params.rows.Options(index);
  ptx::WaitForPreviousKernel();
  const LogitsRow row(params.logits[index], params.summaries + index * params.grid.chunks,
                      params.vocabulary, SampleOptions::Scale(options.temperature),
                      NoAdjustments{});
  const SampledToken drawn = Draw(row, options);
  if (threadIdx.x == 0) params.rows.Store(index, drawn.token, drawn.logprob);
}

}  // namespace

Status Run(const Sample& op, const Context& context) {
  const int64_t rows = op.token_ids.shape.count();
  const int vocabulary = op.logits.shape[-1];
  INFINIOPS_TRY(ExpectWorkspace(context, SampleWorkspaceBytes(rows, vocabulary)));
  return DispatchFloat(op.logits.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const SampleParams<T> params{
        op.logits.rows<const T>(),
        SampleRows::Of(op),
        context.workspace.as<ChunkSummary>(),
        vocabulary,
        SummaryGrid::Of(rows, vocabulary),
        EarlyReads::Of(context, op.key, op.temperature, op.top_k, op.top_p)};
    INFINIOPS_TRY(Launch<SummaryKernel<T>>(context, params.grid.Shape(rows), params));
    return Launch<DrawKernel<T>>(context, {rows, dim3(kThreads)}, params);
  });
}

}  // namespace infiniops::cuda
