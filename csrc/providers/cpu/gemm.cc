// Threads take panels of weight rows. A panel is read from memory once, and stays in cache while
// every row of activations passes over it.
#include <memory>
#include <vector>

#include "providers/cpu/parallel.h"
#include "providers/cpu/simd/dots.h"

namespace infiniops::cpu {
namespace {

constexpr int kPanelColumns = 16;

// `size` elements, `step` apart, side by side in `target`.
template <class T>
void Gather(const T* source, int64_t step, int64_t size, T* target) {
  for (int64_t i = 0; i < size; ++i) target[i] = source[i * step];
}

template <class T>
class Product {
 public:
  Product(const Gemm& op, int layer)
      : op_(op),
        rows_(op.rows()),
        matrix_rows_(rows_ / op.matrices()),
        depth_(op.depth()),
        weights_(op.weights()),
        bias_(op.beta == 0 ? Tensor{} : op.bias()),
        matrices_(weights_.rows<const T>(2)),
        first_matrix_(layer * op.matrices()),
        outs_(op.out.rows<char>()),
        biases_(bias_.rows<const T>()),
        activations_(new float[rows_ * depth_]) {}

  Status Run(const Context& context) {
    INFINIOPS_TRY(WidenActivations(context));
    const int64_t panels = CeilDiv(op_.width(), kPanelColumns);
    return ForEach(
        context, op_.matrices() * panels, kPanelColumns * depth_ * matrix_rows_,
        [&](int64_t task) { MultiplyPanel(task / panels, task % panels * kPanelColumns); });
  }

 private:
  Status WidenActivations(const Context& context) {
    const Tensor a = op_.activations();
    const auto sources = a.rows<const T>();
    return ParallelFor(context, rows_, depth_, [&](int64_t begin, int64_t end) {
      std::vector<T> gathered(op_.trans_a ? depth_ : 0);
      for (int64_t row = begin; row < end; ++row) {
        if (op_.trans_a) Gather(sources[row], a.stride(-1), depth_, gathered.data());
        Convert(op_.trans_a ? gathered.data() : sources[row], depth_,
                activations_.get() + row * depth_);
      }
    });
  }

  void MultiplyPanel(int64_t matrix, int64_t first_column) const {
    const int columns = std::min<int64_t>(kPanelColumns, op_.width() - first_column);
    const T* panel = matrices_[first_matrix_ + matrix] + first_column * weights_.stride(-2);
    int64_t stride = weights_.stride(-2);
    std::vector<T> packed(op_.trans_b ? 0 : columns * depth_);
    if (!op_.trans_b) {
      for (int c = 0; c < columns; ++c) {
        Gather(panel + c * stride, weights_.stride(-1), depth_, packed.data() + c * depth_);
      }
      panel = packed.data();
      stride = depth_;
    }

    const int64_t first_row = matrix * matrix_rows_, end_row = first_row + matrix_rows_;
    for (int64_t row = first_row; row < end_row; row += kMaxDotRows) {
      const int64_t rows = std::min<int64_t>(kMaxDotRows, end_row - row);
      float results[kMaxDotRows][kPanelColumns];
      for (int column = 0; column < columns; column += kDotColumns) {
        const T* right[kDotColumns];  // Past the edge, the last row again.
        for (int c = 0; c < kDotColumns; ++c)
          right[c] = panel + std::min(column + c, columns - 1) * stride;
        const int64_t prefetch_bytes = row == first_row ? kDotColumns * stride * sizeof(T) : 0;
        float sums[kMaxDotRows][kDotColumns];
        Dots(rows, activations_.get() + row * depth_, depth_, right, depth_, sums, prefetch_bytes);
        for (int r = 0; r < rows; ++r) std::memcpy(&results[r][column], sums[r], sizeof sums[r]);
      }
      for (int r = 0; r < rows; ++r) StoreRow(row + r, first_column, columns, results[r]);
    }
  }

  void StoreRow(int64_t row, int64_t first_column, int columns, const float* sums) const {
    T bias[kPanelColumns];
    if (bias_.present)
      Gather(biases_[row] + first_column * bias_.stride(-1), bias_.stride(-1), columns, bias);
    ForEachVector(columns, [&](int64_t i, int count) {
      Floats values = op_.alpha * Load(sums + i, count);
      if (bias_.present) values += op_.beta * Load(bias + i, count);
      if (op_.out.dtype == DType::kFloat32) {
        Store(reinterpret_cast<float*>(outs_[row]) + first_column + i, values, count);
      } else {
        Store(reinterpret_cast<T*>(outs_[row]) + first_column + i, values, count);
      }
    });
  }

  const Gemm& op_;
  const int64_t rows_, matrix_rows_, depth_;
  const Tensor weights_, bias_;
  const Rows<const T> matrices_;
  const int64_t first_matrix_;
  const Rows<char> outs_;
  const Rows<const T> biases_;
  const std::unique_ptr<float[]> activations_;
};

}  // namespace

Status Run(const Gemm& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.b).Read();
  if (layer == LayerIndex::kBad) {
    const auto outs = op.out.rows<char>();
    return ForEach(context, op.rows(), op.width(), [&](int64_t row) {
      std::memset(outs[row], kNanByte, op.width() * SizeOf(op.out.dtype));
    });
  }
  return DispatchFloat(
      op.a.dtype, [&](auto element) { return Product<decltype(element)>(op, layer).Run(context); });
}

}  // namespace infiniops::cpu
