// gemm for few rows and [out, in] weights, as dot products that read the weights straight from
// memory.
//
// The hardware prefetcher follows one stream in each memory page, and one stream gets only three
// quarters of the bandwidth. So a thread divides its range of weight rows into kStreams parts, and
// reads one row of each part at a time.
#pragma once

#include "providers/cpu/gemm/problem.h"

namespace infiniops::cpu {

// The gemm kernel for decoding.
template <class T>
class StreamedGemm {
 public:
  // With more rows the blocked kernel is faster, even with some of its SIMD lanes unused.
  static constexpr int kMaxRows = std::max(4, kLanes * 5 / 8);

  explicit StreamedGemm(const GemmProblem<T>& problem)
      : p_(problem),
        chunks_(CeilDiv(p_.size_k, kChunkSize)),
        activations_(p_.matrices * p_.rows * chunks_) {}

  Status Run(const Context& context) const {
    INFINIOPS_TRY(ForEach(context, p_.matrices, p_.rows * p_.size_k,
                          [&](int64_t matrix) { WidenActivations(matrix); }));
    return ForEachColumnRange(context, p_.matrices, p_.width, kLanes, kMaxColumns, p_.size_k,
                              [&](auto... range) { Multiply(range...); });
  }

 private:
  static constexpr int kMaxColumns = 512, kBytesAhead = 1024;

  void WidenActivations(int64_t matrix) const {
    const auto spare = p_.SpareRows(1);
    for (int64_t row = 0; row < p_.rows; ++row) {
      const T* source = p_.Activations(matrix, row, spare.get());
      Chunk* target = &activations_[(matrix * p_.rows + row) * chunks_];
      ForEachChunk(p_.size_k, [&](int64_t index, int count) {
        target[index] = LoadChunk(source + index * kChunkSize, count);
      });
    }
  }

  void Multiply(int64_t matrix, int64_t first_column, int columns) const {
    const int part = CeilDiv(columns, kStreams);
    const T* const weights = p_.Weights(matrix) + first_column * p_.weight_stride;
    float results[kMaxRows][kMaxColumns];
    for (int column = 0; column < part; ++column) {
      Stream<T> streams[kStreams];  // Past the edge, the last row again.
      for (int s = 0; s < kStreams; ++s) {
        const T* row = weights + std::min(s * part + column, columns - 1) * p_.weight_stride;
        streams[s] = {row, AddressOf(row) + kBytesAhead};
      }
      ForEachTile<kMaxDotRows>(p_.rows, [&](int row, auto rows) {
        float dots[rows][kStreams];
        DotStreams<rows>(activations_.get() + (matrix * p_.rows + row) * chunks_, streams, 0,
                         p_.size_k, dots[0], kStreams);
        for (int r = 0; r < rows; ++r) {
          for (int s = 0; s < kStreams; ++s) results[row + r][s * part + column] = dots[r][s];
        }
      });
    }
    for (int row = 0; row < p_.rows; ++row)
      p_.StoreResults(matrix, row, first_column, columns, results[row]);
  }

  const GemmProblem<T>& p_;
  const int64_t chunks_;
  const Scratch<Chunk> activations_;
};

}  // namespace infiniops::cpu
