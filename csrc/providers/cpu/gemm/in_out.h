// Any rows times [in, out] weights: each row of results is a weighted sum of the weights' rows.
#pragma once

#include "providers/cpu/gemm/product.h"

namespace infiniops::cpu {

template <class T>
class InOutProduct {
 public:
  explicit InOutProduct(const Product<T>& product)
      : p_(product),
        blocks_(CeilDiv(p_.rows, kBlockRows)),
        activations_(p_.matrices * p_.rows * p_.depth) {}

  Status Run(const Context& context) const {
    INFINIOPS_TRY(ForEach(context, p_.matrices * p_.rows, p_.depth, [&](int64_t row) {
      Convert(p_.Activations(row / p_.rows, row % p_.rows, p_.SpareRows(1).get()), p_.depth,
              activations_.get() + row * p_.depth);
    }));
    return ForEachStretch(context, p_.matrices * blocks_, p_.width, kLeastColumns, kMaxColumns,
                          p_.depth * std::min(p_.rows, kBlockRows),
                          [&](int64_t block, int64_t first_column, int columns) {
                            Multiply(block / blocks_, block % blocks_ * kBlockRows, first_column,
                                     columns);
                          });
  }

 private:
  static constexpr int64_t kBlockRows = 96;
  static constexpr int kMaxSteps = 32, kLeastColumns = 128, kMaxColumns = 1024;

  void Multiply(int64_t matrix, int64_t first_row, int64_t first_column, int columns) const {
    const int rows = std::min(kBlockRows, p_.rows - first_row);
    const int chunks = CeilDiv(columns, kChunkSize);
    // Few rows wait for memory, and many for their sums to be loaded and stored.
    const int steps = rows <= 16 ? kMaxSteps / 2 : kMaxSteps;
    const float* const activations = activations_.get() + (matrix * p_.rows + first_row) * p_.depth;
    std::vector<Chunk> sums(rows * chunks);
    for (int64_t start = 0; start < p_.depth; start += steps) {
      const int count = std::min<int64_t>(steps, p_.depth - start);
      Stream<T> streams[kMaxSteps];
      for (int s = 0; s < count; ++s) {
        const T* row = p_.Weights(matrix) + (start + s) * p_.weight_stride + first_column;
        streams[s] = {row, AddressOf(row) + steps * p_.weight_stride * sizeof(T)};
      }
      ForEachTile<kMaxWeightedRows>(rows, [&](int row, auto tile_rows) {
        AddWeightedStreams<tile_rows>(activations + row * p_.depth + start, p_.depth, streams,
                                      count, 0, columns, &sums[row * chunks]);
      });
    }
    for (Chunk& chunk : sums) chunk = InPlainOrder<T>(chunk);
    for (int row = 0; row < rows; ++row)
      p_.StoreResults(matrix, first_row + row, first_column, columns,
                      FloatsOf(&sums[row * chunks]));
  }

  const Product<T>& p_;
  const int64_t blocks_;
  const Scratch<float> activations_;
};

}  // namespace infiniops::cpu
