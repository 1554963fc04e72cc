// The grouped product of 16-bit weights, for GPUs without wgmma. grouped/tiles.cuh has the terms.
//
// A block has one job, and the grid has as many as there can be. Both operands pass through a
// `cp.async` ring. The weights are mma's first operand, and each 16 rows that a tile lacks are
// skipped.
#include "providers/cuda/gate.cuh"
#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/grouped/multiply.cuh"
#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::grouped {
namespace {

using gemm::Matrix;

// The parameters of TiledKernel.
template <class T>
struct TiledParams {
  Matrix<const T> activations, weights;
  int64_t group_stride, layer_stride;
  Matrix<char> out;
  bool out_is_float32;
  std::optional<Activation> activation;
  int width, size_k;  // The width is the result's.
  TileTable table;
  Divisor columns;
  LayerIndex layer;
  EarlyReads early;
};

// Four warps split the columns. In a tall tile, two sets of them take turns at each 16 rows.
template <class T, bool kTall, bool kKMajorValue>
struct TiledShape {
  static constexpr bool kKMajor = kKMajorValue;
  static constexpr int kRows = kTall ? 128 : 32, kColumns = kTall ? 128 : 64;
  static constexpr int kTileK = kTall ? 64 : 128, kStages = 3;
  static constexpr int kColumnWarps = 4, kRowWarps = kTall ? 2 : 1;
  static constexpr int kWarps = kColumnWarps * kRowWarps, kThreads = kWarps * kWarpSize;
  // A warp's, in units of 16.
  static constexpr int kColumnSteps = kColumns / 16 / kColumnWarps,
                       kRowSteps = kRows / 16 / kRowWarps;

  using Activations = SharedTile<T, kTileK>;
  using Weights = SharedTile<T, kKMajor ? kTileK : kColumns>;
  static constexpr int kWeightRows = kKMajor ? kColumns : kTileK;
  static constexpr int kStageBytes = (kRows + kColumns) * kTileK * sizeof(T);
  static_assert(kStages * kStageBytes <= kPortableSharedBytes);
};

// One thread block's work in TiledKernel.
template <class T, class Shape>
struct TiledBlock {
  using Activations = typename Shape::Activations;
  using Weights = typename Shape::Weights;
  using Sums = float[Shape::kColumnSteps][2 * Shape::kRowSteps][4];

  const TiledParams<T>& params;
  const Job job;
  const Matrix<const T> weights;

  __device__ __forceinline__ void Run() const {
    constexpr int kAhead = Shape::kStages - 1;
    for (int step = 0; step < kAhead; ++step) LoadWeights(step);
    ptx::WaitForPreviousKernel();
    for (int step = 0; step < kAhead; ++step) LoadActivations(step);
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step * Shape::kTileK < params.size_k; ++step) {
      ptx::WaitForCopies<kAhead - 1>();
      __syncthreads();
      LoadWeights(step + kAhead);
      LoadActivations(step + kAhead);
      Multiply(step, sums);
    }
    Store(sums);
  }

 private:
  static __device__ __forceinline__ Activations ActivationsOf(int step) {
    return {ptx::SharedAddress(ptx::DynamicShared()) + step % Shape::kStages * Shape::kStageBytes};
  }
  static __device__ __forceinline__ Weights WeightsOf(int step) {
    return {ActivationsOf(step).Skip(Shape::kRows).base};
  }
  static __device__ __forceinline__ int FirstColumnStep() {
    return WarpIndex() % Shape::kColumnWarps * Shape::kColumnSteps;
  }
  static __device__ __forceinline__ int RowStep(int own) {
    return own * Shape::kRowWarps + WarpIndex() / Shape::kColumnWarps;
  }

  // The result's column for one of the block's. With a gate, eight gates and their `up` take turns.
  __device__ __forceinline__ int ColumnOf(int own) const {
    if (!params.activation) return job.column * Shape::kColumns + own;
    return job.column * (Shape::kColumns / 2) + own / 16 * 8 + own % 8;
  }

  __device__ __forceinline__ void LoadWeights(int step) const {
    constexpr int kWarpRows = Shape::kWeightRows / Shape::kWarps;
    const int first = WarpIndex() * kWarpRows, k = step * Shape::kTileK;
    if (k >= params.size_k) return;
    const Weights own_rows = WeightsOf(step).Skip(first);
#pragma unroll
    for (int row = 0; row < kWarpRows; row += Weights::kFillRows) {
      const int own = first + row + Weights::FilledRow();
      if constexpr (Shape::kKMajor) {
        const int column = ColumnOf(own), up = params.activation && own & 8 ? params.width : 0;
        own_rows.Fill(row, weights[column + up] + k, column < params.width, params.size_k - k);
      } else {
        const int column = job.column * Shape::kColumns;
        own_rows.Fill(row, weights[k + own] + column, k + own < params.size_k,
                      params.width - column);
      }
    }
  }

  __device__ __forceinline__ void LoadActivations(int step) const {
    const int k = step * Shape::kTileK;
#pragma unroll
    for (int turn = 0; turn < Shape::kRows / 8 / Shape::kWarps; ++turn) {
      const int first = 8 * (turn * Shape::kWarps + WarpIndex());
      if (k >= params.size_k || first >= RoundUp(job.rows, 16)) break;
#pragma unroll
      for (int row = 0; row < 8; row += Activations::kFillRows) {
        const int own = first + row + Activations::FilledRow();
        ActivationsOf(step).Skip(first).Fill(row, params.activations[job.first_row + own] + k,
                                             own < job.rows, params.size_k - k);
      }
    }
    ptx::CommitCopies();
  }

  __device__ __forceinline__ ptx::Fragment WeightOperand(int step, int columns, int k) const {
    if constexpr (Shape::kKMajor) return WeightsOf(step).Skip(16 * columns).template LoadA<T>(0, k);
    const ptx::Fragment b = WeightsOf(step).template LoadBTransposed<T>(k, columns);
    return {{b.part[0], b.part[2], b.part[1], b.part[3]}};
  }

  __device__ __forceinline__ void Multiply(int step, Sums& sums) const {
    constexpr int kStepsK = Shape::kTileK / 16;
    ptx::Fragment a[kStepsK][Shape::kColumnSteps];
#pragma unroll
    for (int i = 0; i < kStepsK * Shape::kColumnSteps; ++i) {
      const int k = i / Shape::kColumnSteps, columns = i % Shape::kColumnSteps;
      a[k][columns] = WeightOperand(step, FirstColumnStep() + columns, k);
    }
#pragma unroll
    for (int rows = 0; rows < Shape::kRowSteps; ++rows) {
      if (16 * RowStep(rows) >= job.rows) break;
      const Activations own = ActivationsOf(step).Skip(16 * RowStep(rows));
#pragma unroll
      for (int k = 0; k < kStepsK; ++k) {
        const ptx::Fragment b = own.template LoadB<T>(0, k);
#pragma unroll
        for (int i = 0; i < 2 * Shape::kColumnSteps; ++i) {
          ptx::Mma<T>(sums[i / 2][2 * rows + i % 2], a[k][i / 2], b.part[i % 2 * 2],
                      b.part[i % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void Store(const Sums& sums) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int columns = 0; columns < Shape::kColumnSteps; ++columns) {
      const int column = ColumnOf(16 * (FirstColumnStep() + columns) + lane / 4);
#pragma unroll
      for (int i = 0; i < 4 * Shape::kRowSteps; ++i) {
        const int row = 16 * RowStep(i / 4) + i / 2 % 2 * 8 + lane % 4 * 2 + i % 2;
        const float (&four)[4] = sums[columns][i / 2];
        if (row < job.rows && column < params.width) {
          StorePair(params, job.first_row + row, column, four[i % 2], four[i % 2 + 2]);
        }
      }
    }
  }

  // Two sums that lie eight of the block's columns apart. Inlined, this would be most of the code.
  static __device__ __noinline__ void StorePair(const TiledParams<T>& params, int row, int column,
                                                float first, float second) {
    const auto put = [&](int at, float value) {
      if (params.out_is_float32) {
        reinterpret_cast<float*>(params.out[row])[at] = value;
      } else {
        reinterpret_cast<T*>(params.out[row])[at] = static_cast<T>(value);
      }
    };
    if (params.activation) {
      return put(column, Gated<T>(*params.activation, Rounded<T>(first), Rounded<T>(second)));
    }
    put(column, first);
    if (column + 8 < params.width) put(column + 8, second);
  }
};

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 2)
    TiledKernel(const __grid_constant__ TiledParams<T> params) {
  params.early.Begin();
  Job job;
  if (!params.table.JobOfBlock(params.columns, job)) return;
  const T* const weights = params.weights.data + params.layer.Read() * params.layer_stride +
                           job.group * params.group_stride;
  TiledBlock<T, Shape>{params, job, {weights, params.weights.stride}}.Run();
}

template <class T, class Shape>
Status LaunchTiled(const Grouped<Gemm>& product, const Context& context) {
  const Gemm& op = product.fold.gemm;
  const auto& gate = product.fold.gate;
  const Tensor& out = gate ? gate->out : op.out;
  TiledParams<T> params{Matrix<const T>::Of(op.a),
                        {op.b.as<const T>(), op.b.stride(-2)},
                        op.b.stride(-3),
                        op.b.stride(0),
                        Matrix<char>::Of(out),
                        out.dtype == DType::kFloat32,
                        gate ? std::optional(gate->activation) : std::nullopt,
                        static_cast<int>(out.shape[-1]),
                        static_cast<int>(op.size_k()),
                        product.table,
                        {},
                        LayerOf(op.layer, op.b),
                        product.early};
  INFINIOPS_TRY(NumberJobs(product.table, CeilDiv(op.width(), Shape::kColumns), params.columns));
  const LaunchShape shape{product.table.most_tiles * params.columns.value, dim3(Shape::kThreads),
                          Shape::kStages * Shape::kStageBytes};
  return Launch<TiledKernel<T, Shape>>(context, shape, params);
}

}  // namespace

Status MultiplyTiled(const Grouped<Gemm>& product, const Context& context) {
  const Gemm& op = product.fold.gemm;
  return DispatchHalf(op.a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto launch = [&](auto is_tall) {
      constexpr bool kTall = decltype(is_tall)::value;
      return op.trans_b ? LaunchTiled<T, TiledShape<T, kTall, true>>(product, context)
                        : LaunchTiled<T, TiledShape<T, kTall, false>>(product, context);
    };
    const bool is_short = product.table.capacity <= TiledShape<T, false, true>::kRows;
    return is_short ? launch(std::false_type{}) : launch(std::true_type{});
  });
}

}  // namespace infiniops::cuda::grouped
