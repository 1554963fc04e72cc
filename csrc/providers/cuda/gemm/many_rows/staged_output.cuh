// The many-row gemm's `Output`: alpha, a bias or residual, and a gate.
//
// The consumers only round their sums into shared memory, and go on to the next tile. The storers
// apply the gate and write whole rows meanwhile. `c` comes the other way, through the same memory.
#pragma once

#include "providers/cuda/gate.cuh"
#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/gemm/many_rows/shared_memory.cuh"
#include "providers/cuda/ptx/mma.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::gemm::many_rows {

// Where a tile is staged. Each half has rows of eight packets, swizzled against bank conflicts.
struct Staging {
  static constexpr int kHalfPackets = kHalfColumns / kPacketK, kRowBytes = kSlabRowBytes;

  const Schedule& schedule;
  const SharedLayout& layout;

  __device__ __forceinline__ int Offset(int half, int row, int packet) const {
    return layout.staging_at + (half * schedule.tile_rows + row) * kRowBytes +
           (packet ^ row % 8) * kPacketBytes;
  }

  template <class T>
  __device__ __forceinline__ T* At(int half, int row, int packet) const {
    return reinterpret_cast<T*>(ptx::SwizzledShared() + Offset(half, row, packet));
  }
};

template <class T>
struct StagedOutput {
  using Values = Packet<T, kPacketK>;

  Matrix<char> out;  // The gemm's, or the gate's.
  int rows, width;
  bool is_float32, out_is_aligned;
  std::optional<Activation> activation;
  Rows<const T> c;  // Its data is null if there is none.
  int64_t c_step;
  bool c_is_aligned;
  float alpha, beta;

  template <class Op>
  static StagedOutput Of(const ProductFold<Op>& fold) {
    const Product& op = fold.gemm;
    const Tensor &out = fold.gate ? fold.gate->out : op.out,
                 c = op.beta == 0 ? Tensor{} : op.bias();
    const int64_t width = out.shape[-1], c_step = c.present ? c.stride(-1) : 0;
    return {Matrix<char>::Of(out),
            static_cast<int>(op.rows()),
            static_cast<int>(width),
            out.dtype == DType::kFloat32,
            FitWholePackets(out),
            fold.gate ? std::optional(fold.gate->activation) : std::nullopt,
            c.rows<const T>(),
            c_step,
            c_step == 1 && FitWholePackets(c) && width % kPacketK == 0,
            op.alpha,
            op.beta};
  }

  // For the storers: stages the tile's part of `c`.
  __device__ __forceinline__ void Prepare(const Staging& staging, const Segment& segment,
                                          int thread) const {
    constexpr int kRowPackets = 2 * Staging::kHalfPackets;
    if (!c.data) return;
    const int half = thread % kRowPackets / Staging::kHalfPackets;
    const int packet = thread % Staging::kHalfPackets;
    const int column =
        segment.first_column + half * staging.schedule.second_half + packet * kPacketK;
    const int columns = (activation && half ? 2 * width : width) - column;
    const int tile_rows = columns > 0 ? RowsOf(staging, segment) : 0;
#pragma unroll 1
    for (int row = thread / kRowPackets; row < tile_rows; row += kStorers / kRowPackets) {
      const T* const source = c[segment.first_row + row] + column * c_step;
      T* const target = staging.At<T>(half, row, packet);
      if (c_is_aligned) {
        ptx::CopyAsync(ptx::SharedAddress(target), source, true);
      } else {
        Values values;
#pragma unroll
        for (int i = 0; i < kPacketK; ++i) values.values[i] = source[min(i, columns - 1) * c_step];
        values.Store(target);
      }
    }
    ptx::CommitCopies();
    ptx::WaitForCopies<0>();
  }

  // For the consumers. A float32 result is too large to stage, so they store it themselves.
  template <int kEights>
  __device__ __forceinline__ void Finish(const Staging& staging, const Segment& segment,
                                         Sums<kEights>& sums, bool poisoned) const {
    // The shuffle keeps the compiler from holding these addresses throughout the main loop.
    const int lane = threadIdx.x % kWarpSize, warp = WarpIndex();
    const uint32_t first_address = SharedLayout::Address(
        staging.Offset(warp / 4, lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2));
    const int groups = CeilDiv(RowsOf(staging, segment), kGroupRows);
    const auto for_groups = [&](auto visit) {
#pragma unroll
      for (int group = 0; group < kEights / 2; ++group) {
        if (group >= groups) break;
        visit(first_address + group * kGroupRows * Staging::kRowBytes, group,
              [&](int i) -> float& { return sums[2 * group + i / 4][i % 4]; });
      }
    };

    if (const float factor = poisoned ? NAN : alpha; factor != 1) {
#pragma unroll
      for (int i = 0; i < 4 * kEights; ++i) sums[i / 4][i % 4] *= factor;
    }
    if (c.data) {
      for_groups([&](uint32_t address, int, auto sum) {
        const ptx::Fragment added = ptx::LoadMatricesTransposed(address);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = UnpackPair<T>(added.part[i]);
          sum(2 * i) += beta * pair.x, sum(2 * i + 1) += beta * pair.y;
        }
      });
    }
    if (is_float32) {
      const int column = segment.first_column + 16 * warp + lane / 4;
      const int first_row = segment.first_row + lane % 4 * 2;
      const int own_rows = rows - first_row;
      char* target = out[first_row] + column * sizeof(float);
      for_groups([&](uint32_t, int group, auto sum) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int row = group * kGroupRows + i / 4 * 8 + i % 2, further = i / 2 % 2 * 8;
          float* const own = reinterpret_cast<float*>(target + i % 2 * out.stride) + further;
          ptx::StoreIf((row < own_rows) & (column + further < width), own, sum(i));
          if (i % 4 == 3) target += 8 * out.stride;
        }
      });
      return;
    }
    for_groups([&](uint32_t address, int, auto sum) {
      ptx::Fragment rounded;
#pragma unroll
      for (int i = 0; i < 4; ++i) rounded.part[i] = PackPair<T>(sum(2 * i), sum(2 * i + 1));
      ptx::StoreMatricesTransposed(address, rounded);
    });
  }

  // For any `threads`, in whole warps: writes the staged tile to the result.
  __device__ __forceinline__ void Store(const Staging& staging, const Segment& segment, int thread,
                                        int threads) const {
    if (is_float32) return;
    const int row_packets = Staging::kHalfPackets << !activation;
    const int packet = thread & (row_packets - 1),
              column = segment.first_column + packet * kPacketK;
    const int first_row = thread / Staging::kHalfPackets >> !activation;
    const int row_step = threads / Staging::kHalfPackets >> !activation;
    const int tile_rows = column < width ? RowsOf(staging, segment) : 0;
    const auto staged = [&](int half, int row) {
      return Values::Load(staging.At<T>(half, row, packet % Staging::kHalfPackets));
    };
    const auto target = [&](int row) {
      return reinterpret_cast<T*>(out[segment.first_row + row]) + column;
    };

    if (!activation && out_is_aligned) {
#pragma unroll 4
      for (int row = first_row; row < tile_rows; row += row_step) {
        staged(packet / Staging::kHalfPackets, row).Store(target(row));
      }
      return;
    }
#pragma unroll 1
    for (int row = first_row; row < tile_rows; row += row_step) {
      Values values = staged(packet / Staging::kHalfPackets, row);
      if (activation) values = Gate(values, staged(1, row));
      if (out_is_aligned) {
        values.Store(target(row));
        continue;
      }
#pragma unroll
      for (int i = 0; i < kPacketK; ++i) {
        if (column + i < width) target(row)[i] = values.values[i];
      }
    }
  }

 private:
  // It is not positive for the spare tile of a last job.
  __device__ __forceinline__ int RowsOf(const Staging& staging, const Segment& segment) const {
    return min(staging.schedule.tile_rows, rows - segment.first_row);
  }

  __device__ __forceinline__ Values Gate(const Values& gates, const Values& ups) const {
    // With the branch outside the loop, the eight values' long chains overlap.
    const auto gated = [&](Activation known) {
      Values values;
#pragma unroll
      for (int i = 0; i < kPacketK; ++i) values.Set(i, Gated<T>(known, gates[i], ups[i]));
      return values;
    };
    if (*activation == Activation::kSilu) return gated(Activation::kSilu);
    return *activation == Activation::kGelu ? gated(Activation::kGelu)
                                            : gated(Activation::kGeluTanh);
  }
};

}  // namespace infiniops::cuda::gemm::many_rows
