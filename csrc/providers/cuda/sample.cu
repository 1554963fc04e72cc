// Sampling in two kernels. The first uses the whole GPU to find the best token and the mass of each
// chunk of logits. The second draws with one block for each row. Without top-k and top-p it needs
// only those summaries to draw a chunk.
#include "providers/cuda/plans.h"
#include "providers/cuda/sample/row.cuh"

namespace infiniops::cuda {
namespace {

using namespace sampling;

static_assert(sizeof(ChunkSummary) == kSampleSummaryBytes);

constexpr int kSummaryWarps = 8;

// The parameters of both kernels.
template <class T>
struct SampleParams {
  Rows<const T> logits;
  SampleRows rows;
  ChunkSummary* summaries;  // [rows, chunks]
  int vocabulary, chunks;
  Divisor row_blocks;  // Of the first kernel.
  EarlyReads early;    // Of the key and the options.
};

template <class T>
__global__ void __launch_bounds__(kSummaryWarps* kWarpSize)
    SummaryKernel(const __grid_constant__ SampleParams<T> params) {
  params.early.Begin();
  ptx::WaitForPreviousKernel();
  const int64_t row = params.row_blocks.Quotient(blockIdx.x);
  const int first = params.row_blocks.Remainder(blockIdx.x) * kSummaryWarps + WarpIndex();
  const T* logits = params.logits[row];
  const float scale = SampleOptions::Scale(*params.rows.temperature[row]);
  for (int chunk = first; chunk < params.chunks; chunk += params.row_blocks.value * kSummaryWarps) {
    const WarpLogits tokens(logits, params.vocabulary, chunk);
    ChunkSummary summary{tokens.Best()};
    const float largest = fmaxf(ValueOf(summary.best), -FLT_MAX);  // All may be -inf.
    summary.mass = summary.raw_mass = tokens.Mass(largest, 1);
    if (scale != 1 && scale <= FLT_MAX) summary.mass = tokens.Mass(largest, scale);
    if (Lane() == 0) params.summaries[row * params.chunks + chunk] = summary;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    DrawKernel(const __grid_constant__ SampleParams<T> params) {
  params.early.Begin();
  const int64_t index = blockIdx.x;
  const SampleOptions options = params.rows.Options(index);
  ptx::WaitForPreviousKernel();
  const LogitsRow<T> row(params.logits[index], params.summaries + index * params.chunks,
                         params.vocabulary, SampleOptions::Scale(options.temperature));
  const SampledToken drawn = Draw(row, options);
  if (threadIdx.x == 0) params.rows.Store(index, drawn.token, drawn.logprob);
}

}  // namespace

Status Run(const Sample& op, const Context& context) {
  const int64_t rows = op.token_ids.shape.count();
  const int vocabulary = op.logits.shape[-1], chunks = CeilDiv(vocabulary, kChunk);
  INFINIOPS_TRY(ExpectWorkspace(context, SampleWorkspaceBytes(rows, vocabulary)));
  constexpr int64_t kBlocksWanted = 1024;
  const int64_t row_blocks =
      std::clamp<int64_t>(kBlocksWanted / rows, 1, CeilDiv(chunks, kSummaryWarps));
  return DispatchFloat(op.logits.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const SampleParams<T> params{
        op.logits.rows<const T>(),
        SampleRows::Of(op),
        context.workspace.as<ChunkSummary>(),
        vocabulary,
        chunks,
        Divisor::Of(row_blocks),
        EarlyReads::Of(context, op.key, op.temperature, op.top_k, op.top_p)};
    INFINIOPS_TRY(Launch<SummaryKernel<T>>(
        context, {rows * row_blocks, dim3(kSummaryWarps * kWarpSize)}, params));
    return Launch<DrawKernel<T>>(context, {rows, dim3(kThreads)}, params);
  });
}

}  // namespace infiniops::cuda
