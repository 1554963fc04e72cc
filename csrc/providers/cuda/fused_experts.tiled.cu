// The grouped product of quantised weights, for GPUs without wgmma: a block of the gemm's tiled
// kernel for each job that there can be.
#include "providers/cuda/gemm/quantized/tiled.cuh"
#include "providers/cuda/grouped/multiply.cuh"

namespace infiniops::cuda::grouped {
namespace {

namespace quantized = gemm::quantized;

// The parameters of QuantizedKernel.
template <class T>
struct QuantizedParams {
  quantized::TiledParams<T> product;     // Of the first group's weights, and all rows.
  int64_t values_stride, scales_stride;  // The bytes from one group to the next.
  TileTable table;
  Divisor columns;
  EarlyReads early;
};

template <class T, class Shape>
__global__ void __launch_bounds__(quantized::kTiledThreads, Shape::kRows <= 32 ? 2 : 1)
    QuantizedKernel(const __grid_constant__ QuantizedParams<T> params) {
  params.early.Begin();
  Job job;
  if (!params.table.JobOfBlock(params.columns, job)) return;
  quantized::TiledParams<T> own = params.product;
  own.rows = job.first_row + job.rows;
  own.weights.values.data += job.group * params.values_stride;
  own.weights.scales.data += job.group * params.scales_stride;
  own.output.epilogue.bias.data = nullptr;  // As a constant, it keeps the copy in registers.
  quantized::TiledBlock<T, Shape>{own, own.weights.layer.Read(), job.column * Shape::kTiles,
                                  job.first_row}
      .Run();
}

}  // namespace

Status MultiplyTiled(const Grouped<QuantizedGemm>& product, const Context& context) {
  const QuantizedGemm& op = product.fold.gemm;
  return quantized::DispatchTiledShape(op, product.table.capacity, [&](auto tiled_shape) {
    using Shape = decltype(tiled_shape);
    using T = typename Shape::Decode::T;
    QuantizedParams<T> params{
        quantized::TiledParams<T>::template Of<Shape>(product.fold, 1, product.early),
        op.values.stride(-4) * SizeOf(op.values.dtype),
        op.scales.stride(-4) * SizeOf(op.scales.dtype),
        product.table,
        {},
        product.early};
    INFINIOPS_TRY(NumberJobs(product.table, CeilDiv(params.product.weights.tiles, Shape::kTiles),
                             params.columns));
    const LaunchShape shape{product.table.most_tiles * params.columns.value,
                            dim3(quantized::kTiledThreads),
                            params.product.template SharedBytes<Shape>()};
    return Launch<QuantizedKernel<T, Shape>>(context, shape, params);
  });
}

}  // namespace infiniops::cuda::grouped
