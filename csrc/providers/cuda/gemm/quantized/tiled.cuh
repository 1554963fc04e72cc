// Quantised gemm for any number of rows, on GPUs without wgmma. packed.cuh has the terms.
//
// The weights, their records and the activations pass through a `cp.async` ring. A warp decodes one
// piece of two tiles from each stage, and multiplies it by all of the block's rows. Where a block
// has few columns, its warps split K.
#pragma once

#include "providers/cuda/gemm/quantized/decoder.cuh"
#include "providers/cuda/gemm/quantized/tile_output.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::gemm::quantized {

constexpr int kTiledWarps = 8, kTiledThreads = kTiledWarps * kWarpSize, kTiledStages = 3;
constexpr int kWarpTiles = 2;
constexpr int kBandRowTiles = 16;  // Blocks that run together share rows, so the L2 holds them.

template <class T, bool kFp8, int kRowsValue, int kSplitsValue>
struct TiledShape {
  using Decode = Decoder<T, kFp8>;
  static constexpr int kRows = kRowsValue, kSplits = kSplitsValue;
  static constexpr int kTiles = kTiledWarps / kSplits * kWarpTiles, kOctets = 2 * kTiles;

  // A stage has the values, the activations and the records.
  static constexpr int kChunks = kSplits * Decode::kPieceChunks;
  static constexpr int kOctetBytes = kSplits * kPieceBytes;
  static constexpr int kRowBytes = kChunks * kChunkK * sizeof(T);
  static constexpr int kRowPitch = kRowBytes + kPacketBytes;  // Against bank conflicts.
  static constexpr int kRowsAt = kOctets * kOctetBytes, kRecordsAt = kRowsAt + kRows * kRowPitch;

  // In the end, the ring holds the sums.
  static constexpr int kSumsPitch = kTiles * kOctetRows + 2;
  static constexpr int kSumsBytes = kSplits * kRows * kSumsPitch * sizeof(float2);
};

// The parameters of TiledKernel.
template <class T>
struct TiledParams {
  PackedWeights weights;
  Matrix<const char> activations;
  int rows, row_bytes, steps;
  Divisor band_rows;     // In tiles of rows.
  Divisor record_loads;  // The packets of one octet's records in a stage.
  int stage_bytes;
  TileOutput<T> output;
  EarlyReads early;  // Of the weights.

  template <class Shape>
  static TiledParams Of(const QuantizedGemmFold& fold, int band_rows, EarlyReads early) {
    const QuantizedGemm& op = fold.gemm;
    const PackedWeights weights = PackedWeights::Of(fold);
    const int octet_records = weights.format.BytesFor(Shape::kChunks);
    return {weights,
            Matrix<const char>::Of(op.a),
            static_cast<int>(op.rows()),
            static_cast<int>(op.size_k() * sizeof(T)),
            static_cast<int>(CeilDiv(op.chunks(), Shape::kChunks)),
            Divisor::Of(band_rows),
            Divisor::Of(octet_records / kPacketBytes),
            RoundUp(Shape::kRecordsAt + Shape::kOctets * octet_records, kCellBytes),
            TileOutput<T>::Of(fold),
            early};
  }

  template <class Shape>
  int SharedBytes() const {
    return std::max(kTiledStages * stage_bytes, Shape::kSumsBytes);
  }
};

// One thread block's work in TiledKernel.
template <class T, class Shape>
struct TiledBlock {
  using Decode = typename Shape::Decode;
  using Sums = float[kWarpTiles][Shape::kRows / 8][4];

  const TiledParams<T>& params;
  int layer, first_tile, first_row;

  __device__ __forceinline__ void Run() const {
    for (int step = 0; step < kTiledStages - 1; ++step) LoadWeights(step);
    ptx::WaitForPreviousKernel();
    for (int step = 0; step < kTiledStages - 1; ++step) LoadActivations(step);

    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < params.steps; ++step) {
      ptx::WaitForCopies<kTiledStages - 2>();
      __syncthreads();
      LoadWeights(step + kTiledStages - 1);
      LoadActivations(step + kTiledStages - 1);
      Multiply(StageOf(step), sums);
    }
    ApplyFactors(sums);
    __syncthreads();
    Store(sums);
  }

 private:
  static __device__ __forceinline__ int Split() { return WarpIndex() % Shape::kSplits; }
  static __device__ __forceinline__ int WarpTile() {
    return WarpIndex() / Shape::kSplits * kWarpTiles;
  }

  __device__ __forceinline__ uint32_t StageOf(int step) const {
    return ptx::SharedAddress(ptx::DynamicShared()) + step % kTiledStages * params.stage_bytes;
  }

  // What lies past an operand arrives as zeros.
  __device__ __forceinline__ void LoadWeights(int step) const {
    const PackedWeights& weights = params.weights;
    if (step >= params.steps) return;
    const auto load = [&](const PackedArray& array, uint32_t target, int own, int offset) {
      const int octet = weights.OctetOf(first_tile + own / 2, own % 2);
      ptx::CopyAsync(target, array.Octet(layer, octet) + offset,
                     octet < weights.octets && offset < array.octet_bytes);
    };
#pragma unroll
    for (int first = 0; first < Shape::kRowsAt; first += kTiledThreads * kPacketBytes) {
      const int at = first + threadIdx.x * kPacketBytes;
      load(weights.values, StageOf(step) + at, at / Shape::kOctetBytes,
           step * Shape::kOctetBytes + at % Shape::kOctetBytes);
    }
    if (const int own = params.record_loads.Quotient(threadIdx.x); own < Shape::kOctets) {
      load(weights.scales, StageOf(step) + Shape::kRecordsAt + threadIdx.x * kPacketBytes, own,
           weights.format.OffsetOf(step * Shape::kChunks) +
               params.record_loads.Remainder(threadIdx.x) * kPacketBytes);
    }
  }

  __device__ __forceinline__ void LoadActivations(int step) const {
    constexpr int kBytes = Shape::kRows * Shape::kRowBytes;
#pragma unroll
    for (int first = 0; first < kBytes && step < params.steps;
         first += kTiledThreads * kPacketBytes) {
      const int at = first + threadIdx.x * kPacketBytes, row = at / Shape::kRowBytes;
      const int64_t offset = int64_t{step} * Shape::kRowBytes + at % Shape::kRowBytes;
      ptx::CopyAsync(StageOf(step) + Shape::kRowsAt + at + row * kPacketBytes,
                     params.activations[first_row + row] + offset,
                     first_row + row < params.rows && offset < params.row_bytes);
    }
    ptx::CommitCopies();
  }

  // For one of this warp's tiles, and a chunk of the stage.
  __device__ __forceinline__ Decode DecoderOf(uint32_t stage, int tile, int chunk) const {
    const ScaleFormat& format = params.weights.format;
    const int octet_records = params.record_loads.value * kPacketBytes;
    const uint32_t records = stage + Shape::kRecordsAt + 2 * (WarpTile() + tile) * octet_records;
    return Decode::Read(format, ScaleReader(format), records + format.OffsetOf(chunk),
                        octet_records);
  }

  __device__ __forceinline__ void Multiply(uint32_t stage, Sums& sums) const {
    const int lane = threadIdx.x % kWarpSize, first_chunk = Split() * Decode::kPieceChunks;
    const uint32_t x = stage + Shape::kRowsAt + lane % 8 * Shape::kRowPitch +
                       lane / 8 * kPacketBytes + first_chunk * kChunkK * sizeof(T);
    ptx::Fragment pieces[kWarpTiles];
    Decode decoders[kWarpTiles];
#pragma unroll
    for (int chunk = 0; chunk < Decode::kPieceChunks; ++chunk) {
      ptx::Fragment operands[kWarpTiles][2];
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        const int octet = 2 * (WarpTile() + tile);
        if (chunk == 0) {
          pieces[tile] = ptx::LoadMatrices(stage + octet * Shape::kOctetBytes +
                                           Split() * kPieceBytes + PieceOffset(Shape::kOctetBytes));
        }
        if (chunk == 0 || params.weights.format.group_shift == 0) {
          decoders[tile] = DecoderOf(stage, tile, first_chunk + chunk);
        }
        decoders[tile].template Decode<true>(pieces[tile], chunk, operands[tile]);
      }
#pragma unroll
      for (int rows = 0; rows < Shape::kRows / 8; ++rows) {
        const ptx::Fragment own =
            ptx::LoadMatrices(x + rows * 8 * Shape::kRowPitch + chunk * kChunkK * sizeof(T));
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i) {
          const int tile = i % kWarpTiles, step = i / kWarpTiles;
          ptx::Mma<T>(sums[tile][rows], operands[tile][step], own.part[2 * step],
                      own.part[2 * step + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void ApplyFactors(Sums& sums) const {
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      const Decode decoder = DecoderOf(StageOf(params.steps - 1), tile, 0);
#pragma unroll
      for (int i = 0; i < Shape::kRows / 2; ++i) {
        sums[tile][i / 4][i % 4] *= decoder.FinalFactor(params.weights.format, i / 2 % 2);
      }
    }
  }

  // The splits are added in a fixed order.
  __device__ __forceinline__ void Store(const Sums& sums) const {
    constexpr int kPlaces = Shape::kTiles * kOctetRows;
    const auto at = [](int split, int row, int place) -> float2& {
      return reinterpret_cast<float2*>(
          ptx::DynamicShared())[(split * Shape::kRows + row) * Shape::kSumsPitch + place];
    };
    const int lane = threadIdx.x % kWarpSize, split = Split(), warp_tile = WarpTile();
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Shape::kRows / 4; ++i) {
        const float (&four)[4] = sums[tile][i / 2];
        at(split, i / 2 * 8 + lane % 4 * 2 + i % 2, (warp_tile + tile) * kOctetRows + lane / 4) =
            make_float2(four[i % 2], four[i % 2 + 2]);
      }
    }
    __syncthreads();
    const int place = threadIdx.x % kPlaces, tile = first_tile + place / kOctetRows;
    const int rows = tile < params.weights.tiles ? min(Shape::kRows, params.rows - first_row) : 0;
#pragma unroll 1
    for (int row = threadIdx.x / kPlaces; row < rows; row += kTiledThreads / kPlaces) {
      const float start = layer == LayerIndex::kBad ? NAN : 0;
      float2 total = {start, start};
#pragma unroll
      for (int each = 0; each < Shape::kSplits; ++each) {
        total.x += at(each, row, place).x, total.y += at(each, row, place).y;
      }
      params.output.Store(params.weights, first_row + row, tile, place % kOctetRows, total);
    }
  }
};

template <class T, class Shape>
__global__ void __launch_bounds__(kTiledThreads, Shape::kRows <= 32 ? 2 : 1)
    TiledKernel(const __grid_constant__ TiledParams<T> params) {
  params.early.Begin();
  const int row_tile = blockIdx.y * params.band_rows.value + params.band_rows.Remainder(blockIdx.x);
  if (row_tile * Shape::kRows >= params.rows) return;
  TiledBlock<T, Shape>{params, params.weights.layer.Read(),
                       params.band_rows.Quotient(blockIdx.x) * Shape::kTiles,
                       row_tile * Shape::kRows}
      .Run();
}

template <class T, class Shape>
Status LaunchTiled(const QuantizedGemmFold& fold, const Context& context) {
  constexpr int kMaxBands = 65535;  // The limit of a grid's second axis.
  const int row_tiles = CeilDiv(fold.gemm.rows(), Shape::kRows);
  const int bands = std::min(CeilDiv(row_tiles, kBandRowTiles), kMaxBands);
  const auto params = TiledParams<T>::template Of<Shape>(fold, CeilDiv(row_tiles, bands),
                                                         EarlyReadsOf(fold, context));
  const LaunchShape shape{
      int64_t{CeilDiv(params.weights.tiles, Shape::kTiles)} * params.band_rows.value,
      dim3(kTiledThreads), params.template SharedBytes<Shape>(), static_cast<unsigned>(bands)};
  return Launch<TiledKernel<T, Shape>>(context, shape, params);
}

// Calls back with the shape whose tiles have 16, 32 or 64 rows.
template <class Callback>
Status DispatchTiledShape(const QuantizedGemm& op, int tile_rows, Callback callback) {
  return DispatchFormats(op, [&](auto type, auto is_fp8) {
    using T = typename decltype(type)::type;
    constexpr bool kFp8 = decltype(is_fp8)::value;
    if (tile_rows == 16) return callback(TiledShape<T, kFp8, 16, 8>{});
    if (tile_rows == 32) return callback(TiledShape<T, kFp8, 32, 4>{});
    return callback(TiledShape<T, kFp8, 64, 2>{});
  });
}

}  // namespace infiniops::cuda::gemm::quantized
