// Multiplies groups of rows, each by its own matrix, in one parallel loop.
//
// A thread takes a range of a block's columns, and runs gemm or quantized_gemm on it alone. So it
// packs the block's activations for itself, which costs about as much as a few more columns do.
#pragma once

#include <vector>

#include "providers/cpu/provider.h"

namespace infiniops::cpu {

// `size` entries of an axis, from `start` on.
inline Tensor Narrow(Tensor tensor, int axis, int64_t start, int64_t size) {
  tensor.data = tensor.as<char>() + start * tensor.strides[axis] * SizeOf(tensor.dtype);
  tensor.shape.sizes[axis] = size;
  return tensor;
}

// One entry of the first axis.
inline Tensor Entry(const Tensor& stacked, int64_t index) {
  Tensor entry{true, Narrow(stacked, 0, index, 1).data, stacked.dtype, {}};
  for (int axis = 1; axis < stacked.rank(); ++axis) {
    entry.strides[axis - 1] = stacked.strides[axis];
    entry.shape = entry.shape.Append(stacked.shape[axis]);
  }
  return entry;
}

// Consecutive rows that meet the same matrix.
struct RowBlock {
  // The blocked kernels take no more rows in one pass over the weights.
  static constexpr int64_t kMaxRows = 256;

  int64_t matrix, first_row, rows;
};

// Divides a group into blocks of nearly one size. An empty group has none.
inline void AppendBlocks(int64_t matrix, int64_t first_row, int64_t rows,
                         std::vector<RowBlock>& blocks) {
  for (int64_t left = CeilDiv(rows, RowBlock::kMaxRows); left > 0; --left) {
    blocks.push_back({matrix, first_row, rows / left});
    first_row += blocks.back().rows;
    rows -= blocks.back().rows;
  }
}

// Calls `multiply(matrix, first_column, out, a, context)` on parts that cover the blocks' rows of
// `out`. A part starts at a multiple of `unit` columns, and its context has one thread.
template <class Multiply>
Status MultiplyBlocks(const Tensor& out, const Tensor& a, const std::vector<RowBlock>& blocks,
                      int unit, const Context& context, Multiply multiply) {
  // Multiplying this many rows by some weights takes about as long as reading the weights.
  constexpr int kRowsPerShare = 8;
  const auto shares_of = [](const RowBlock& block) { return CeilDiv(block.rows, kRowsPerShare); };

  // A unit is as many items as its block has shares, so that all items take about equally long. It
  // goes to the thread that has the first of them.
  const int64_t width = out.shape[1], units = CeilDiv(width, unit);
  std::vector<int64_t> starts{0};
  for (const RowBlock& block : blocks) starts.push_back(starts.back() + units * shares_of(block));

  const Context one_thread(1, nullptr);
  return ParallelFor(context, starts.back(), unit * a.shape[1], [&](int64_t begin, int64_t end) {
    size_t index = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[index] < end; ++index) {
      const RowBlock& block = blocks[index];
      const auto column_at = [&](int64_t item) {
        const int64_t own = std::max<int64_t>(item - starts[index], 0);
        return std::min(CeilDiv(own, shares_of(block)) * unit, width);
      };
      const int64_t first = column_at(begin), columns = column_at(end) - first;
      if (columns == 0) continue;
      // On one thread a product fails only by throwing, which the outer loop reports.
      (void)multiply(block.matrix, first,
                     Narrow(out, 0, block.first_row, block.rows).SliceLast(first, columns),
                     Narrow(a, 0, block.first_row, block.rows), one_thread);
    }
  });
}

// Whole strips of every kernel for [out, in] weights, quantised or not.
constexpr int kOutInUnit = 48;

// `matrices` is [groups, width, K] with `trans_b`, and otherwise [groups, K, width].
inline Status MultiplyDenseBlocks(const Tensor& out, const Tensor& a, const Tensor& matrices,
                                  bool trans_b, const std::vector<RowBlock>& blocks,
                                  const Context& context) {
  constexpr int kInOutUnit = 128;
  return MultiplyBlocks(
      out, a, blocks, trans_b ? kOutInUnit : kInOutUnit, context,
      [&](int64_t matrix, int64_t first_column, const Tensor& part, const Tensor& rows,
          const Context& one_thread) {
        const Tensor b =
            Narrow(Entry(matrices, matrix), trans_b ? 0 : 1, first_column, part.shape[1]);
        return Run(Gemm{{part, rows, {}, {}}, b, /*trans_a=*/false, trans_b}, one_thread);
      });
}

// `values` and `scales` are those of quantized_gemm, with a leading axis for the groups.
inline Status MultiplyQuantizedBlocks(const Tensor& out, const Tensor& a, const Tensor& values,
                                      const Tensor& scales, const std::vector<RowBlock>& blocks,
                                      const Context& context) {
  return MultiplyBlocks(
      out, a, blocks, kOutInUnit, context,
      [&](int64_t matrix, int64_t first_column, const Tensor& part, const Tensor& rows,
          const Context& one_thread) {
        const auto octets_of = [&](const Tensor& packed) {
          return Narrow(Entry(packed, matrix), 0, first_column / QuantizedGemm::kOctetRows,
                        part.shape[1] / QuantizedGemm::kOctetRows);
        };
        return Run(QuantizedGemm{{part, rows, {}, {}}, octets_of(values), octets_of(scales)},
                   one_thread);
      });
}

}  // namespace infiniops::cpu
