// gemm for any number of rows and [in, out] weights: each row of results is a weighted sum of the
// weights' rows.
#pragma once

#include "providers/cpu/gemm/problem.h"

namespace infiniops::cpu {

// The gemm kernel for [in, out] weights.
template <class T>
class InOutGemm {
 public:
  explicit InOutGemm(const GemmProblem<T>& problem)
      : p_(problem),
        blocks_(CeilDiv(p_.rows, kBlockRows)),
        activations_(p_.matrices * p_.rows * p_.size_k) {}

  Status Run(const Context& context) const {
    INFINIOPS_TRY(ForEach(context, p_.matrices * p_.rows, p_.size_k, [&](int64_t row) {
      Convert(p_.Activations(row / p_.rows, row % p_.rows, p_.SpareRows(1).get()), p_.size_k,
              activations_.get() + row * p_.size_k);
    }));
    return ForEachColumnRange(context, p_.matrices * blocks_, p_.width, kMinColumns, kMaxColumns,
                              p_.size_k * std::min(p_.rows, kBlockRows),
                              [&](int64_t block, int64_t first_column, int columns) {
                                Multiply(block / blocks_, block % blocks_ * kBlockRows,
                                         first_column, columns);
                              });
  }

 private:
  static constexpr int64_t kBlockRows = 96;
  static constexpr int kMaxSteps = 32, kMinColumns = 128, kMaxColumns = 1024;

  void Multiply(int64_t matrix, int64_t first_row, int64_t first_column, int columns) const {
    const int rows = std::min(kBlockRows, p_.rows - first_row);
    const int chunks = CeilDiv(columns, kChunkSize);
    // With few rows the limit is reading the weights. With many, it is loading and storing the
    // sums, so each pass takes more of K.
    const int steps = rows <= 16 ? kMaxSteps / 2 : kMaxSteps;
    const float* const activations =
        activations_.get() + (matrix * p_.rows + first_row) * p_.size_k;
    std::vector<Chunk> sums(rows * chunks);
    for (int64_t start = 0; start < p_.size_k; start += steps) {
      const int count = std::min<int64_t>(steps, p_.size_k - start);
      Stream<T> streams[kMaxSteps];
      for (int s = 0; s < count; ++s) {
        const T* row = p_.Weights(matrix) + (start + s) * p_.weight_stride + first_column;
        streams[s] = {row, AddressOf(row) + steps * p_.weight_stride * sizeof(T)};
      }
      ForEachTile<kMaxWeightedRows>(rows, [&](int row, auto tile_rows) {
        AddWeightedStreams<tile_rows>(activations + row * p_.size_k + start, p_.size_k, streams,
                                      count, 0, columns, &sums[row * chunks]);
      });
    }
    for (Chunk& chunk : sums) chunk = InPlainOrder<T>(chunk);
    for (int row = 0; row < rows; ++row)
      p_.StoreResults(matrix, first_row + row, first_column, columns,
                      FloatsOf(&sums[row * chunks]));
  }

  const GemmProblem<T>& p_;
  const int64_t blocks_;
  const Scratch<float> activations_;
};

}  // namespace infiniops::cpu
