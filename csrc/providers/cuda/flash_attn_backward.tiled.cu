#include "providers/cuda/attention/backward/tiled.cuh"

namespace infiniops::cuda::attention::backward {
namespace {

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kWarps* kWarpSize, 1)
    TiledKernel(const __grid_constant__ Call<T> call) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL  // There, HopperKernel takes every call.
  BeginKernel();
  TiledBlock<T, Shape>(call).Run();
#endif
}

// Calls back with the largest shape that fits the GPU's shared memory.
template <class Callback>
auto WithShape(int head_size, const Device& device, Callback callback) {
  const auto choose = [&](auto large, auto small) {
    static_assert(decltype(small)::kBytes <= kPortableSharedBytes);
    const bool fits = large.kBytes + kReservedSharedBytes <= device.shared_bytes_per_sm;
    return fits ? callback(large) : callback(small);
  };
  if (head_size <= 64) return choose(TiledShape<64, 128, 64>{}, TiledShape<64, 128, 64>{});
  if (head_size <= 128) return choose(TiledShape<128, 128, 64>{}, TiledShape<128, 64, 32>{});
  return choose(TiledShape<256, 64, 32>{}, TiledShape<256, 32, 32, 4, 1>{});
}

}  // namespace

TileSizes TiledTiles(int head_size, const Device& device) {
  return WithShape(head_size, device,
                   [](auto shape) { return TileSizes{shape.kKeys, shape.kRows}; });
}

template <class T>
Status LaunchTiled(const Call<T>& call, const Context& context) {
  return WithShape(call.dq.head_size, context.device, [&](auto shape) {
    return Launch<TiledKernel<T, decltype(shape)>>(
        context, {context.device.sm_count, dim3(shape.kWarps * kWarpSize), shape.kBytes}, call);
  });
}

template Status LaunchTiled(const Call<__half>&, const Context&);
template Status LaunchTiled(const Call<__nv_bfloat16>&, const Context&);

}  // namespace infiniops::cuda::attention::backward
