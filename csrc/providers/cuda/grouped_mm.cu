#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/grouped/multiply.cuh"

namespace infiniops::cuda {
namespace {

constexpr int kThreads = 256;

// The parameters of PrepareKernel.
struct PrepareParams {
  const int32_t* offs;
  int groups, rows;
  grouped::TileTable table;
  gemm::Matrix<uint4> out;
  int out_packets;
};

// The first block writes the table. The others clear the rows that are in no group.
__global__ void __launch_bounds__(kThreads)
    PrepareKernel(const __grid_constant__ PrepareParams params) {
  __shared__ int ends[kThreads];
  BeginKernel();
  int last_end = 0;
  const auto rows_of = [&](int group) {
    const int offset = group < params.groups ? min(max(params.offs[group], 0), params.rows) : 0;
    const int start = last_end;
    ends[threadIdx.x] =
        grouped::BlockScan(offset, last_end, [](int a, int b) { return max(a, b); });
    __syncthreads();
    return ends[threadIdx.x] - (threadIdx.x ? ends[threadIdx.x - 1] : start);
  };
  if (blockIdx.x == 0) return params.table.Write(params.groups, rows_of, [](int, int) {});

  for (int first = 0; first < params.groups; first += kThreads) rows_of(first + threadIdx.x);
  constexpr int kWarps = kThreads / kWarpSize;
  for (int row = last_end + (blockIdx.x - 1) * kWarps + WarpIndex(); row < params.rows;
       row += (gridDim.x - 1) * kWarps) {
    for (int packet = threadIdx.x % kWarpSize; packet < params.out_packets; packet += kWarpSize) {
      params.out[row][packet] = {};
    }
  }
}

}  // namespace

Status Run(const GroupedMm& op, const Context& context) {
  if (SizeOf(op.mat_a.dtype) != 2 || !FitWholePackets(op.mat_a, op.mat_b, op.out)) {
    return InvalidArgument(
        "the CUDA kernels take float16 or bfloat16, and rows that are multiples of 16 bytes, got ",
        op.mat_a.dtype, ' ', op.mat_a.shape, " and ", op.mat_b.shape);
  }
  INFINIOPS_TRY(ExpectWorkspace(context, grouped::TableBytes::Of(op.rows(), op.groups())));
  const int capacity = grouped::CapacityFor(op.rows(), op.groups(), op.rows(),
                                            /*is_quantized=*/false, context.device);
  const auto table =
      grouped::TileTable::In(context.workspace.data, op.rows(), op.groups(), capacity);
  const int groups = op.mat_b.empty() ? 0 : op.groups();  // With no K, all rows are zeros.

  constexpr int kMostClearingBlocks = 32;  // More would keep the product from starting early.
  LaunchShape shape{1 + std::min<int64_t>(CeilDiv(op.rows(), 16), kMostClearingBlocks),
                    dim3(kThreads)};
  shape.carveout = kLargestCarveout;
  INFINIOPS_TRY(Launch<PrepareKernel>(
      context, shape,
      PrepareParams{op.offs.as<const int32_t>(), groups, static_cast<int>(op.rows()), table,
                    gemm::Matrix<uint4>::Of(op.out),
                    static_cast<int>(UnitsPerRow<uint4>(op.out))}));
  if (groups == 0) return {};
  const Gemm product{{op.out, op.mat_a, {}, {}}, op.mat_b, /*trans_a=*/false, op.trans_b};
  return grouped::Multiply(grouped::Grouped<Gemm>{{{}, product}, table, {false}}, context);
}

}  // namespace infiniops::cuda
