// Puts the folded norm of one row in shared memory, for a block's own range of K.
//
// The norm's weight follows the row there. wgmma reads eight rows where there is one: it gets the
// next packets, and the sums of those rows are dropped.
#pragma once

#include "providers/cuda/gemm/hopper/layout.cuh"
#include "providers/cuda/ptx/tma.cuh"

namespace infiniops::cuda::gemm::hopper {

inline int64_t NormBytes(int64_t panels) { return 2 * panels * kPanelRowBytes; }

template <class T>
struct SharedNorm {
  const FoldedNorm<T>& norm;

  // For the consumers. Each has the same packets in every step, so only the squares are shared.
  __device__ __forceinline__ void Prepare(const Layout& layout, const BlockWork& work) const {
    const int packets = norm.packets;
    uint4* const shared = reinterpret_cast<uint4*>(ptx::SwizzledShared() + layout.norm_at);
    const int first = work.first_panel * kPanelPackets, count = work.panels * kPanelPackets;
    const int first_own = (threadIdx.x - first) % kConsumers;
    uint4* const weights = shared + count;
#pragma unroll 1
    for (int own = first_own; norm.weight && own < count; own += kConsumers) {
      ptx::CopyAsync(ptx::SharedAddress(weights + own), norm.weight + first + own,
                     first + own < packets);
    }
    ptx::CommitCopies();
    ptx::WaitForPreviousKernel();

    const bool stores = work.first_column == 0;
    auto& warp_squares = Stage::StateOf(layout).warp_squares;
    const float own_squares = WarpSum(AddUp([&](int packet, uint4 values) {
      if (!InRange(packet - first, count)) return;
      shared[packet - first] = values;
      if (stores && norm.sum.data) norm.sum.data[packet] = values;
    }));
    if (threadIdx.x % kWarpSize == 0) warp_squares[threadIdx.x / kWarpSize] = own_squares;
    ptx::WaitForCopies<0>();
    SyncConsumers();

    float squares = 0;
#pragma unroll
    for (float part : warp_squares) squares += part;
    const float scale = norm.Scale(squares, norm.epsilon);
#pragma unroll 1
    for (int own = first_own; own < count; own += kConsumers) {
      uint4 values = {};
      if (first + own < packets) {
        values = norm.Scaled(shared[own], scale, norm.weight ? weights[own] : norm.Ones(),
                             norm.weight_offset);
        if (stores) norm.out.data[first + own] = values;
      }
      shared[own] = values;
    }
    ptx::FenceAsyncProxy();
    SyncConsumers();
  }

 private:
  // Shows `keep` this thread's packets of the rounded sum, and returns their squares.
  template <class Keep>
  __device__ __forceinline__ float AddUp(Keep keep) const {
    constexpr int kInFlight = 4;
    const uint4 *const added = norm.input.data, *const old = norm.residual.data;
    const int packets = norm.packets;
    float squares = 0;
#pragma unroll 1
    for (int start = threadIdx.x; start < packets; start += kInFlight * kConsumers) {
      uint4 values[kInFlight] = {}, olds[kInFlight] = {};
#pragma unroll
      for (int load = 0; load < kInFlight; ++load) {
        const int packet = start + load * kConsumers;
        if (packet < packets) values[load] = added[packet];
        if (packet < packets && old) olds[load] = old[packet];
      }
#pragma unroll
      for (int load = 0; load < kInFlight; ++load) {
        values[load] = norm.Add(values[load], olds[load]);
        squares += norm.Squares(values[load]);
        if (start + load * kConsumers < packets) keep(start + load * kConsumers, values[load]);
      }
    }
    return squares;
  }
};

}  // namespace infiniops::cuda::gemm::hopper
