// Quantised gemm for up to 4 rows, on every GPU. It is bound by the time to read the weights.
// packed.cuh and unit_ring.cuh have the terms.
//
// There is a block for each SM, with some whole tiles. Its warps take equal ranges of those tiles'
// units, and each streams its own through a ring in shared memory, so the loop has no barrier. The
// rings fill before the wait for the previous kernel. A block takes half of an SM's shared memory,
// so that the next kernel's rings fill while this one runs.
#pragma once

#include "providers/cuda/gemm/quantized/decoder.cuh"
#include "providers/cuda/gemm/quantized/staged_rows.cuh"
#include "providers/cuda/gemm/quantized/streaming_plan.cuh"
#include "providers/cuda/gemm/quantized/tile_output.cuh"

namespace infiniops::cuda::gemm::quantized {

// The parameters of StreamingKernel.
template <class T>
struct StreamingParams {
  PackedWeights weights;
  StreamingPlan plan;
  StagedRows<T> rows;
  TileOutput<T> output;
  EarlyReads early;  // Of the weights, the norms' too.
};

// One warp's work in StreamingKernel. `kFine` says that groups are shorter than 128.
template <class T, bool kFp8, bool kFine, bool kHasZeros>
class StreamingWarp {
 public:
  __device__ __forceinline__ StreamingWarp(const StreamingParams<T>& params)
      : params_(params), plan_(params.plan), warp_(WarpIndex()) {
    const Divisor& tile_units = plan_.ring.tile_units;
    const int first = warp_ * plan_.warp_units.value;
    units_ = min(plan_.warp_units.value, plan_.Tiles() * tile_units.value - first);
    tile_ = tile_units.Quotient(first), unit_ = first - tile_ * tile_units.value;
  }

  __device__ __forceinline__ UnitRing<kFine> FillRing(int layer) const {
    const uint32_t address = ptx::SharedAddress(ptx::DynamicShared()) + warp_ * plan_.ring.bytes();
    return {params_.weights, plan_.ring, address, layer, plan_.FirstTile() + tile_, unit_, units_};
  }

  // Leaves the sums of each of its tiles in the slot with the number of the tile plus the warp's.
  __device__ __forceinline__ void Multiply(UnitRing<kFine>& ring) {
    const ScaleFormat& format = params_.weights.format;
    const ScaleReader reader(format);
    const int lane = threadIdx.x % kWarpSize, row = min(lane % 4, params_.rows.rows - 1);
    const uint32_t rows = ptx::SharedAddress(ptx::DynamicShared()) + plan_.rows_at +
                          (row * params_.rows.pitch() + lane / 8) * kPacketBytes +
                          lane / 4 % 2 * kHalfChunks * kChunkRowBytes;
    const int pieces = PieceOffset(kUnitOctetBytes);
    const int records = kUnitValueBytes + format.OffsetOf(OwnHalf() * kHalfChunks);
#pragma unroll 1
    for (int left = units_; left > 0; unit_ = 0, ++tile_) {
      const int count = min(left, plan_.ring.tile_units.value - unit_);
      uint32_t x = rows + unit_ * kUnitChunks * kChunkRowBytes;
      float totals[4] = {};
      left -= count;
#pragma unroll 1
      for (int done = 0; done < count; ++done, x += kUnitChunks * kChunkRowBytes) {
        const uint32_t stage = ring.Wait();
        MultiplyUnit(reader, stage, stage + pieces, stage + records, x, totals);
        ring.Refill();
      }
      Flush(totals);
    }
  }

 private:
  using Decode = Decoder<T, kFp8>;
  static constexpr int kUnitChunks = kUnitOctetBytes / Decode::kChunkBytes;
  static constexpr int kHalfChunks = kUnitChunks / 2, kChunkRowBytes = kChunkK * sizeof(T);
  static constexpr int kGroupChunks = kFine ? 1 : kHalfChunks;

  // mma has eight columns for four rows. So the first four hold the activations of a unit's first
  // half, and the others those of its second: one load serves both. A lane keeps its own half's
  // sums.
  static __device__ __forceinline__ int OwnHalf() { return threadIdx.x % 4 / 2; }

  __device__ __forceinline__ void MultiplyUnit(const ScaleReader& reader, uint32_t stage,
                                               uint32_t pieces, uint32_t own_records, uint32_t x,
                                               float (&totals)[4]) const {
    const ScaleFormat& format = params_.weights.format;
    ptx::Fragment piece[2];
#pragma unroll
    for (int first = 0; first < kHalfChunks; first += kGroupChunks) {
      const uint32_t record = own_records + format.OffsetOf(first);
      const float scales[2] = {reader.Scale(record), reader.Scale(record + plan_.ring.scale_bytes)};
      Decode decoders[2] = {Decode::Plain(), Decode::Plain()};
#pragma unroll
      for (int half = 0; kHasZeros && half < 2; ++half) {
        const int offset = kUnitValueBytes + format.OffsetOf(half * kHalfChunks + first);
        decoders[half].ReadZeros(reader, stage + offset, plan_.ring.scale_bytes);
      }
      float sums[2][4] = {};
#pragma unroll
      for (int chunk = first; chunk < first + kGroupChunks; ++chunk) {
        const ptx::Fragment own = ptx::LoadMatrices(x + chunk * kChunkRowBytes);
        ptx::Fragment operands[2][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (chunk % Decode::kPieceChunks == 0) {
            piece[half] =
                ptx::LoadMatrices(pieces + (half * kHalfChunks + chunk) * Decode::kChunkBytes);
          }
          decoders[half].template Decode<false>(piece[half], chunk % Decode::kPieceChunks,
                                                operands[half]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::Mma<T>(sums[i % 2], operands[i % 2][i / 2], own.part[i / 2 * 2],
                      own.part[i / 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[i] = fmaf(OwnHalf() ? sums[1][i] : sums[0][i], scales[i / 2], totals[i]);
      }
    }
  }

  __device__ __forceinline__ void Flush(float (&totals)[4]) const {
    const int lane = threadIdx.x % kWarpSize, rows = params_.rows.rows;
    float2* const slot = reinterpret_cast<float2*>(ptx::DynamicShared() + plan_.partial_sums_at) +
                         (tile_ + warp_) * rows * kOctetRows;
#pragma unroll
    for (float& total : totals) total += __shfl_xor_sync(kFullWarp, total, 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane % 4 * 2 + i;
      if (row < rows) slot[row * kOctetRows + lane / 4] = make_float2(totals[i], totals[i + 2]);
    }
  }

  const StreamingParams<T>& params_;
  const StreamingPlan& plan_;
  const int warp_;
  int units_, tile_, unit_;  // The tile is counted within the block.
};

// Adds up the warps' partial sums, in a fixed order.
template <class T>
__device__ __forceinline__ void StoreTiles(const StreamingParams<T>& params, float factor) {
  const StreamingPlan& plan = params.plan;
  const int first_tile = plan.FirstTile(), tiles = plan.Tiles(), rows = params.rows.rows;
  const int lane = threadIdx.x % kWarpSize;
  const auto* const slots =
      reinterpret_cast<const float2*>(ptx::DynamicShared() + plan.partial_sums_at);
#pragma unroll 1
  for (int tile = threadIdx.x / kWarpSize; tile < tiles; tile += blockDim.x / kWarpSize) {
    const int first_warp = plan.warp_units.Quotient(tile * plan.ring.tile_units.value);
    const int last_warp = plan.warp_units.Quotient((tile + 1) * plan.ring.tile_units.value - 1);
#pragma unroll 1
    for (int item = lane; item < rows * kOctetRows; item += kWarpSize) {
      float2 total = {};
#pragma unroll 4
      for (int warp = first_warp; warp <= last_warp; ++warp) {
        const float2 part = slots[(tile + warp) * rows * kOctetRows + item];
        total.x += part.x, total.y += part.y;
      }
      params.output.Store(params.weights, item / kOctetRows, first_tile + tile, item % kOctetRows,
                          make_float2(total.x * factor, total.y * factor));
    }
  }
}

// `kRows` is the rows, rounded up to a power of two. One kernel with the norms of all three counts
// measured slower, even where it ran none of them.
template <class T, bool kFp8, bool kFine, bool kHasZeros, int kRows>
__global__ void __maxnreg__(kStreamingRegisters)
    StreamingKernel(const __grid_constant__ StreamingParams<T> params) {
  params.early.Begin();
  const int layer = params.weights.layer.Read();
  StreamingWarp<T, kFp8, kFine, kHasZeros> warp(params);
  auto ring = warp.FillRing(layer);
  char* const shared = ptx::DynamicShared();
  params.rows.template Stage<kRows>(reinterpret_cast<uint4*>(shared + params.plan.rows_at),
                                    reinterpret_cast<float*>(shared + params.plan.partial_sums_at));
  __syncthreads();
  warp.Multiply(ring);
  __syncthreads();
  StoreTiles(params, layer == LayerIndex::kBad ? NAN : Decoder<T, kFp8>::kUnscaledFactor);
}

template <auto kKernel, class T>
Status LaunchStreaming(const StreamingParams<T>& params, Extent values, const Context& context) {
  int warps = kRingWarps;
  if (params.plan.is_partner && !context.dry_run) {
    cudaFuncAttributes kernel;
    INFINIOPS_TRY(Check(cudaFuncGetAttributes(&kernel, kKernel), "reading a kernel's registers"));
    warps = PartnerWarps(kernel.numRegs);
  }
  LaunchShape shape{params.plan.blocks, dim3(warps * kWarpSize), params.plan.bytes};
  shape.carveout = kLargestCarveout;  // Or there would be room for no other block.
  shape.read_once = values;
  return Launch<kKernel>(context, shape, params);
}

inline Status RunStreaming(const QuantizedGemmFold& fold, const StreamingPlan& plan,
                           const Context& context) {
  const QuantizedGemm& op = fold.gemm;
  ++context.streaming_launches;
  return DispatchFormats(op, [&](auto type, auto is_fp8) {
    using T = typename decltype(type)::type;
    constexpr bool kFp8 = decltype(is_fp8)::value;
    const StreamingParams<T> params{PackedWeights::Of(fold),
                                    plan,
                                    {Matrix<const uint4>::Of(op.a), FoldedNorm<T>::Of(fold.norm),
                                     BranchNorm::Of(fold.branch_norm), static_cast<int>(op.rows()),
                                     static_cast<int>(op.size_k() / kPacketK),
                                     plan.ring.tile_units.value * UnitK(op) / kPacketK},
                                    TileOutput<T>::Of(fold),
                                    EarlyReadsOf(fold, context)};
    const auto launch = [&](auto is_fine, auto rows) {
      constexpr bool kFine = decltype(is_fine)::value;
      constexpr int kRows = decltype(rows)::value;
      const Extent values = op.values.extent();
      if (op.has_zeros()) {
        return LaunchStreaming<StreamingKernel<T, kFp8, kFine, !kFp8, kRows>>(params, values,
                                                                              context);
      }
      return LaunchStreaming<StreamingKernel<T, kFp8, kFine, false, kRows>>(params, values,
                                                                            context);
    };
    const auto with_rows = [&](auto rows) {
      return params.weights.format.is_fine() ? launch(std::true_type{}, rows)
                                             : launch(std::false_type{}, rows);
    };
    if (op.rows() > 2) return with_rows(Constant<kStreamingMaxRows>{});
    return op.rows() == 2 ? with_rows(Constant<2>{}) : with_rows(Constant<1>{});
  });
}

}  // namespace infiniops::cuda::gemm::quantized
