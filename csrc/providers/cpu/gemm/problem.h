// What gemm's kernels share: where the operands' rows are, and how the threads divide them.
//
// The CPU provider has its own gemm because XLA:CPU's bfloat16 dot reads weights far below the
// memory's bandwidth.
#pragma once

#include <vector>

#include "ops/gemm.h"
#include "providers/cpu/gemm/results.h"
#include "providers/cpu/parallel.h"
#include "providers/cpu/scratch.h"
#include "providers/cpu/simd/products.h"

namespace infiniops::cpu {

// The sizes and operands of one gemm call: `matrices` products of [rows, K] by [K, width].
template <class T>
class GemmProblem {
 public:
  const int64_t matrices, rows, width, size_k;
  const int64_t weight_stride;  // Between the rows of `b`, as it lies in memory.

  GemmProblem(const Gemm& op, int layer)
      : matrices(op.matrices()),
        rows(op.rows() / matrices),
        width(op.width()),
        size_k(op.size_k()),
        weight_stride(op.b.stride(-2)),
        activation_step_(op.trans_a ? op.activations().stride(-1) : 1),
        first_matrix_(layer * matrices),
        activations_(op.activations().rows<const T>()),
        weights_(op.b.rows<const T>(2)),
        results_(op) {}

  const T* Weights(int64_t matrix) const { return weights_[first_matrix_ + matrix]; }

  // Returns a row of activations as a contiguous array. A strided row is first copied to `spare`.
  const T* Activations(int64_t matrix, int64_t row, T* spare) const {
    const T* source = activations_[matrix * rows + row];
    if (activation_step_ == 1) return source;
    for (int64_t i = 0; i < size_k; ++i) spare[i] = source[i * activation_step_];
    return spare;
  }

  std::unique_ptr<T[]> SpareRows(int count) const {
    return std::unique_ptr<T[]>(activation_step_ == 1 ? nullptr : new T[count * size_k]);
  }

  void StoreResults(int64_t matrix, int64_t row, int64_t first_column, int64_t columns,
                    const float* sums) const {
    results_.Write<T>(matrix * rows + row, first_column, columns, sums);
  }

 private:
  const int64_t activation_step_, first_matrix_;
  const Rows<const T> activations_, weights_;
  const ResultWriter results_;
};

// Divides the columns of several groups among the threads, in multiples of `unit`. Each column has
// that `cost`. Calls `body(group, first_column, columns)` with at most `most` columns, which is a
// multiple of `unit`.
template <class Body>
Status ForEachColumnRange(const Context& context, int64_t groups, int64_t width, int unit, int most,
                          int64_t cost, Body body) {
  const int64_t units = CeilDiv(width, unit);
  return ParallelFor(context, groups * units, unit * cost, [&](int64_t item, int64_t end) {
    while (item < end) {
      const int64_t first = item % units, left = std::min(end - item, units - first);
      const int64_t count = CeilDiv(left, CeilDiv(left, most / unit));
      body(item / units, first * unit, std::min(count * unit, width - first * unit));
      item += count;
    }
  });
}

}  // namespace infiniops::cpu
