// The generic elementwise kernel, for operators whose outputs do not depend on each other.
#pragma once

#include <algorithm>

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda {

constexpr int kForEachThreads = 256;

// The parameters of ForEachKernel.
template <class Body>
struct ForEachParams {
  int64_t rows, columns;
  Body body;
};

template <class Body, int kBlocks>
__global__ void __launch_bounds__(kForEachThreads, kBlocks)
    ForEachKernel(const __grid_constant__ ForEachParams<Body> params) {
  BeginKernel();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= params.rows) return;
#pragma unroll 1
  for (int64_t column = blockIdx.y * blockDim.x + threadIdx.x; column < params.columns;
       column += gridDim.y * blockDim.x) {
    params.body(row, column);
  }
}

// Runs body(row, column) on the device, neighbouring columns on neighbouring threads. A large body
// gets more registers if it says that `kBlocks` blocks on an SM are enough.
template <int kBlocks = 0, class Body>
Status ForEach(const Context& context, int64_t rows, int64_t columns, const Body& body) {
  constexpr int64_t kMaxBlocksY = 65535;
  unsigned across = 1;
  while (across < kForEachThreads && across < columns) across *= 2;
  const unsigned down = kForEachThreads / across;
  LaunchShape shape{CeilDiv(rows, down), dim3(across, down)};
  shape.blocks_y = std::min(CeilDiv(columns, across), kMaxBlocksY);
  return Launch<ForEachKernel<Body, kBlocks>>(context, shape,
                                              ForEachParams<Body>{rows, columns, body});
}

}  // namespace infiniops::cuda
