// The backward kernel for sm_90a. It is persistent and warp-specialised: the first warpgroup has a
// loader warp and two adder warps, and gives most of its registers to the other two, the consumers.
#include "providers/cuda/attention/backward/hopper_adder.cuh"
#include "providers/cuda/attention/backward/hopper_consumer.cuh"
#include "providers/cuda/attention/backward/hopper_loader.cuh"
#include "providers/cuda/attention/operands.cuh"

namespace infiniops::cuda::attention::backward {
namespace {

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    HopperKernel(const __grid_constant__ HopperParams<T> params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const int warp = WarpIndex();
  if (threadIdx.x == 0) HopperShared<Shape>::InitBarriers();
  if (warp == 1 && threadIdx.x % kWarpSize < 2) {
    ptx::PrefetchTensorMap(params.keys[threadIdx.x % 2]);
    ptx::PrefetchTensorMap(params.queries[threadIdx.x % 2]);
  }
  __syncthreads();
  BeginKernel();
  if (warp < 4) {
    ptx::ShrinkRegisters<Shape::kProducerRegisters>();
    if (warp == 0) {
      HopperLoader<T, Shape>(params).Run();
    } else if (warp >= 2 && ptx::ElectOne()) {
      HopperAdder<T, Shape>(params.call, warp - 2).Run();
    }
  } else {
    ptx::GrowRegisters<Shape::kConsumerRegisters>();
    HopperConsumer<T, Shape>(params.call, warp - 4).Run();
  }
#endif
}

template <class Callback>
auto WithShape(int head_size, Callback callback) {
  return DispatchHeadSize(head_size, [&](auto dim) { return callback(HopperShape<dim.value>{}); });
}

}  // namespace

TileSizes HopperTiles(int head_size) {
  return WithShape(head_size, [](auto shape) { return TileSizes{shape.kKeys, shape.kRows}; });
}

template <class T>
Status LaunchHopper(const Call<T>& call, const Context& context) {
  const int head_size = call.dq.head_size;
  const auto describe = [&](CUtensorMap& map, const SlotArray<const T>& array, bool is_key) {
    const Plan& plan = call.plan;
    const int heads = plan.kv_heads * (is_key ? 1 : plan.group.value);
    return CutOffRows(array, (is_key ? call.dk : call.dq).sums.rows, heads, head_size,
                      (is_key ? plan.tile_keys : plan.step_rows).value)
        .Encode(map, context);
  };
  HopperParams<T> params{{}, {}, call};
  INFINIOPS_TRY(describe(params.keys[0], call.k, true));
  INFINIOPS_TRY(describe(params.keys[1], call.v, true));
  INFINIOPS_TRY(describe(params.queries[0], call.q, false));
  INFINIOPS_TRY(describe(params.queries[1], call.dout, false));
  return WithShape(head_size, [&](auto shape) {
    using Shape = decltype(shape);
    return Launch<HopperKernel<T, Shape>>(
        context, {context.device.sm_count, dim3(Shape::kThreads), HopperShared<Shape>::kBytes},
        params);
  });
}

template Status LaunchHopper(const Call<__half>&, const Context&);
template Status LaunchHopper(const Call<__nv_bfloat16>&, const Context&);

}  // namespace infiniops::cuda::attention::backward
