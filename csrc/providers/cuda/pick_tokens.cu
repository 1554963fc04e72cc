// The two kernels of sample.cu, with two summaries of each chunk: one raw, and one adjusted.
#include "common/picking.h"
#include "providers/cuda/plans.h"
#include "providers/cuda/sample/row.cuh"

namespace infiniops::cuda {
namespace {

using namespace sampling;

static_assert(PickTokens::kMaxTop <= kWarpSize);

struct PickParams {
  PickRows rows;
  ChunkSummary* summaries;  // [rows, 2, chunks]
  SummaryGrid grid;

  __device__ __forceinline__ ChunkSummary* Raw(int64_t row) const {
    return summaries + 2 * row * grid.chunks;
  }

  __device__ __forceinline__ ChunkSummary* Adjusted(int64_t row) const {
    return Raw(row) + grid.chunks;
  }
};

__global__ void __launch_bounds__(SummaryGrid::kWarps* kWarpSize)
    SummariesKernel(const __grid_constant__ PickParams params) {
  BeginKernel();
  const int64_t row = params.grid.Row();
  const int vocabulary = params.rows.vocabulary;
  const float* logits = params.rows.logits[row];
  const float scale = params.rows.ScaleOf(row);
  const Adjustments all = params.rows.AdjustmentsOf(row);
  params.grid.ForOwnChunks([&](int chunk) {
    WarpLogits tokens(logits, vocabulary, chunk), changed = tokens;
    ChunkSummary raw, adjusted;
    if (all.has_more_than_mask()) {
      all.Apply(changed.logits, changed.start);
      adjusted = changed.Summary(scale);
    }
    if (all.mask) all.Mask(tokens.logits, tokens.start);
    raw = tokens.Summary(all.has_more_than_mask() ? 1 : scale);
    if (Lane() > 0) return;
    params.Raw(row)[chunk] = raw;
    params.Adjusted(row)[chunk] = all.has_more_than_mask() ? adjusted : raw;
  });
}

// A row's adjustments lie in shared memory, since a thread of so large a block has few registers.
struct SharedAdjustments {
  const Adjustments* adjustments;

  template <int kCount>
  __device__ __forceinline__ void Apply(float (&logits)[kCount], uint32_t start) const {
    adjustments->Apply(logits, start);
  }
};

__global__ void __launch_bounds__(kThreads) PickKernel(const __grid_constant__ PickParams params) {
  BeginKernel();
  __shared__ Adjustments only_mask, all;
  const int64_t index = blockIdx.x;
  const PickRows& rows = params.rows;
  if (threadIdx.x == 0) {
    all = rows.AdjustmentsOf(index);
    only_mask = all.OnlyMask();
  }
  __syncthreads();
  const float* logits = rows.logits[index];
  LogitsRow raw(logits, params.Raw(index), rows.vocabulary, 1, SharedAdjustments{&only_mask});
  LogitsRow adjusted(logits, params.Adjusted(index), rows.vocabulary, rows.ScaleOf(index),
                     SharedAdjustments{&all});
  Pick(rows, index, raw, adjusted);
}

}  // namespace

Status Run(const PickTokens& op, const Context& context) {
  INFINIOPS_TRY(ExpectWorkspace(context, 2 * SampleWorkspaceBytes(op.rows(), op.vocabulary())));
  const PickParams params{PickRows::Of(op), context.workspace.as<ChunkSummary>(),
                          SummaryGrid::Of(op.rows(), op.vocabulary())};
  INFINIOPS_TRY(Launch<SummariesKernel>(context, params.grid.Shape(op.rows()), params));
  return Launch<PickKernel>(context, {op.rows(), dim3(kThreads)}, params);
}

}  // namespace infiniops::cuda
