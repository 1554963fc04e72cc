// gemm for few rows and [out, in] weights, as dot products that read the weights straight from
// memory.
//
// The hardware prefetcher follows one stream in each memory page, and one stream gets only three
// quarters of the bandwidth. So a thread divides its range of weight rows into kStreams parts, and
// reads one row of each part at a time.
//
// The registers hold the sums of a tile of three rows of activations, and further tiles read the
// same weights from the cache. Each tile prefetches its share of the next weights, so that memory
// is read at an even pace.
#pragma once

#include "providers/cpu/gemm/factors.h"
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
                          [&](int64_t matrix) { PackActivations(matrix); }));
    return ForEachColumnRange(context, p_.matrices, p_.width, kLanes, kMaxColumns, p_.size_k,
                              [&](auto... range) { Multiply(range...); });
  }

 private:
  static constexpr int kMaxColumns = 512, kBytesAhead = 1024;
  static constexpr int kMaxTileRows = 3, kMaxSums = kRegisters * 3 / 4;
  static constexpr int kVectors = Factors<T>::kVectors;

  // Only AMD CPUs choose the build with BF16 instructions. One stream does fill their bandwidth.
#ifdef __AVX512BF16__
  static constexpr bool kPrefersOneStream = true;
#else
  static constexpr bool kPrefersOneStream = false;
#endif

  // One chunk of a row of activations.
  struct RowChunk {
    Floats factors[kVectors];
  };

  // What one tile reads and prefetches.
  struct Pass {
    const T* streams[kStreams];
    int64_t bytes_ahead, chunk_bytes;  // Of the first prefetch, and from one to the next.
  };

  // A matrix's activations are [chunks, rows].
  RowChunk* Packed(int64_t matrix, int64_t row) const {
    return activations_.get() + matrix * chunks_ * p_.rows + row;
  }

  void PackActivations(int64_t matrix) const {
    const auto spare = p_.SpareRows(1);
    for (int64_t row = 0; row < p_.rows; ++row) {
      const T* source = p_.Activations(matrix, row, spare.get());
      RowChunk* target = Packed(matrix, row);
      ForEachChunk(p_.size_k, [&](int64_t index, int count) {
        Factors<T>::Unpack(source + index * kChunkSize, count, target[index * p_.rows].factors);
      });
    }
  }

  void Multiply(int64_t matrix, int64_t first_column, int columns) const {
    if constexpr (kPrefersOneStream) {
      if (p_.rows == 1 && p_.weight_stride == p_.size_k && columns % kStreams == 0)
        return MultiplyInOneStream(matrix, first_column, columns);
    }
    const int part = CeilDiv(columns, kStreams), tiles = CeilDiv(p_.rows, kMaxTileRows);
    const T* const weights = p_.Weights(matrix) + first_column * p_.weight_stride;
    const int64_t share = p_.size_k * sizeof(T) / tiles;
    float results[kMaxRows][kMaxColumns];
    Pass pass;
    pass.chunk_bytes = kChunkSize * sizeof(T) / tiles;
    for (int column = 0; column < part; ++column) {
      for (int s = 0; s < kStreams; ++s)  // Past the edge, the last row again.
        pass.streams[s] = weights + std::min(s * part + column, columns - 1) * p_.weight_stride;
      pass.bytes_ahead = kBytesAhead + (tiles - 1) * share;
      ForEachTile<kMaxTileRows>(p_.rows, [&](int row, auto rows) {
        MultiplyTile<rows>(Packed(matrix, row), pass, &results[row][column], part);
        pass.bytes_ahead += share;
      });
    }
    for (int row = 0; row < p_.rows; ++row)
      p_.StoreResults(matrix, row, first_column, columns, results[row]);
  }

  // For one row, with the same bits. It multiplies by adjacent rows of weights while it prefetches
  // the next ones in the order of their addresses, so short rows cost no more than long ones.
  void MultiplyInOneStream(int64_t matrix, int64_t first_column, int columns) const {
    const RowChunk* const x = Packed(matrix, 0);
    const int64_t size_k = p_.size_k;
    float results[kMaxColumns];
    for (int column = 0; column < columns; column += kStreams) {
      const T* const weights = p_.Weights(matrix) + (first_column + column) * size_k;
      const uintptr_t next = AddressOf(weights + kStreams * size_k);
      Floats sums[1][kStreams] = {};
      ForEachChunk(size_k, [&](int64_t index, int count) INFINIOPS_INLINE {
        ForEachSum(sums, [&](Floats& sum, int, int s) INFINIOPS_INLINE {
          const uintptr_t ahead = next + (index * kStreams * kChunkSize + s * count) * sizeof(T);
          for (unsigned line = 0; line < kChunkSize * sizeof(T); line += kLineBytes)
            __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));  // Into the L1 cache.
          Floats factors[kVectors];
          Factors<T>::Unpack(weights + s * size_k + index * kChunkSize, count, factors);
          INFINIOPS_UNROLL
          for (int v = 0; v < kVectors; ++v) Factors<T>::Add(sum, x[index].factors[v], factors[v]);
        });
      });
      StoreSums(sums, results + column, kStreams);
    }
    p_.StoreResults(matrix, 0, first_column, columns, results);
  }

  // The microkernel. In a row of `results`, the streams' columns are `part` apart.
  template <int kRows>
  __attribute__((noinline)) void MultiplyTile(const RowChunk* activations, const Pass& pass,
                                              float* results, int part) const {
    constexpr int kTogether = kRows * kStreams <= kMaxSums ? kStreams : kStreams / 2;
    for (int first = 0; first < kStreams; first += kTogether) {
      Floats sums[kRows][kTogether] = {};
      ForEachChunk(p_.size_k, [&](int64_t index, int count) INFINIOPS_INLINE {
        const RowChunk* const x = activations + index * p_.rows;
        INFINIOPS_UNROLL
        for (int s = 0; s < kTogether; ++s) {
          const T* const stream = pass.streams[first + s];
          PrefetchChunk<T>(AddressOf(stream) + pass.bytes_ahead + index * pass.chunk_bytes);
          Floats factors[kVectors];
          Factors<T>::Unpack(stream + index * kChunkSize, count, factors);
          INFINIOPS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            INFINIOPS_UNROLL
            for (int r = 0; r < kRows; ++r)
              Factors<T>::Add(sums[r][s], x[r].factors[v], factors[v]);
          }
        }
      });
      float totals[kRows * kTogether];
      StoreSums(sums, totals, kTogether);
      for (int r = 0; r < kRows; ++r) {
        for (int s = 0; s < kTogether; ++s)
          results[r * kMaxColumns + (first + s) * part] = totals[r * kTogether + s];
      }
    }
  }

  const GemmProblem<T>& p_;
  const int64_t chunks_;
  const Scratch<RowChunk> activations_;
};

}  // namespace infiniops::cpu
