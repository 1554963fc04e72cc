// Puts a folded norm's result in shared memory, for a block's own range of K.
//
// In shared memory, the rows' packets are interleaved, and the weight follows. wgmma reads eight
// rows where there are fewer: it gets the next packets, and the sums of those rows are dropped.
#pragma once

#include "providers/cuda/gemm/hopper/layout.cuh"
#include "providers/cuda/ptx/tma.cuh"

namespace infiniops::cuda::gemm::hopper {

inline int64_t NormBytes(int rows, int64_t panels) { return (rows + 1) * panels * kPanelRowBytes; }

template <class T>
struct SharedNorm {
  const FoldedNorm<T>& norm;

  // For the consumers. Each has the same packets in every step, so only the squares are shared.
  __device__ __forceinline__ void Prepare(const Layout& layout, const BlockWork& work) const {
    const int rows = norm.rows, packets = norm.packets;
    uint4* const shared = reinterpret_cast<uint4*>(ptx::SwizzledShared() + layout.norm_at);
    const int first = work.first_panel * kPanelPackets, count = work.panels * kPanelPackets;
    const int first_own = (threadIdx.x - first) % kConsumers;
    uint4* const weights = shared + rows * count;
#pragma unroll 1
    for (int own = first_own; norm.weight && own < count; own += kConsumers) {
      ptx::CopyAsync(ptx::SharedAddress(weights + own), norm.weight + first + own,
                     first + own < packets);
    }
    ptx::CommitCopies();
    ptx::WaitForPreviousKernel();

    const bool stores = work.first_column == 0;
    auto& warp_squares = Stage::StateOf(layout).warp_squares;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const float squares = WarpSum(AddUp(row, [&](int packet, uint4 values) {
        if (!InRange(packet - first, count)) return;
        shared[(packet - first) * rows + row] = values;
        if (stores && norm.sum.data) norm.sum[row][packet] = values;
      }));
      if (threadIdx.x % kWarpSize == 0) warp_squares[row][threadIdx.x / kWarpSize] = squares;
    }
    ptx::WaitForCopies<0>();
    SyncConsumers();

#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      float squares = 0;
#pragma unroll
      for (float part : warp_squares[row]) squares += part;
      const float scale = norm.Scale(squares, norm.epsilon);
#pragma unroll 1
      for (int own = first_own; own < count; own += kConsumers) {
        uint4 values = {};
        if (first + own < packets) {
          values = norm.Scaled(shared[own * rows + row], scale,
                               norm.weight ? weights[own] : norm.Ones(), norm.weight_offset);
          if (stores) norm.out[row][first + own] = values;
        }
        shared[own * rows + row] = values;
      }
    }
    ptx::FenceAsyncProxy();
    SyncConsumers();
  }

 private:
  // Shows `keep` this thread's packets of the rounded sum, and returns their squares.
  template <class Keep>
  __device__ __forceinline__ float AddUp(int row, Keep keep) const {
    constexpr int kInFlight = 4;
    const uint4 *const added = norm.input[row], *const old = norm.residual[row];
    const int packets = norm.packets;
    float squares = 0;
#pragma unroll 1
    for (int start = threadIdx.x; start < packets; start += kInFlight * kConsumers) {
      uint4 values[kInFlight] = {}, olds[kInFlight] = {};
#pragma unroll
      for (int load = 0; load < kInFlight; ++load) {
        const int packet = start + load * kConsumers;
        if (packet < packets) values[load] = added[packet];
        if (packet < packets && norm.residual.data) olds[load] = old[packet];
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
