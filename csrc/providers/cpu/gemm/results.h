// How the sums of a matrix product become its results.
#pragma once

#include "ops/product.h"
#include "providers/cpu/parallel.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {

// Writes alpha * sums + beta * c to the rows of `out`.
class ResultWriter {
 public:
  explicit ResultWriter(const Product& op)
      : op_(op),
        bias_(op.beta == 0 ? Tensor{} : op.bias()),
        biases_(bias_.rows<const char>()),
        outs_(op.out.rows<char>()) {}

  // `T` is the element type of `a`.
  template <class T>
  void Write(int64_t row, int64_t first_column, int64_t columns, const float* sums) const {
    char* const out = outs_[row];
    const int64_t bias_step = bias_.present ? bias_.stride(-1) : 0;
    const T* const bias = bias_.present ? reinterpret_cast<const T*>(biases_[row]) : nullptr;
    const float alpha = op_.alpha, beta = op_.beta;
    const auto store = [&](auto* results) {
      ForEachVector(columns, [&](int64_t i, int count) {
        Floats values = alpha * Load(sums + i, count);
        if (bias) values += beta * Gather(bias + (first_column + i) * bias_step, bias_step, count);
        Store(results + first_column + i, values, count);
      });
    };
    if (op_.out.dtype == DType::kFloat32) return store(reinterpret_cast<float*>(out));
    store(reinterpret_cast<T*>(out));
  }

 private:
  template <class T>
  static Floats Gather(const T* source, int64_t step, int count) {
    if (step == 1) return Load(source, count);
    T gathered[kLanes] = {};
    for (int i = 0; i < count; ++i) gathered[i] = source[i * step];
    return Load(gathered);
  }

  const Product& op_;
  const Tensor bias_;
  const Rows<const char> biases_;
  const Rows<char> outs_;
};

// The result of a layer that is out of range.
inline Status FillWithNan(const Product& op, const Context& context) {
  const auto outs = op.out.rows<char>();
  return ForEach(context, op.rows(), op.width(), [&](int64_t row) {
    std::memset(outs[row], kNanByte, op.width() * SizeOf(op.out.dtype));
  });
}

}  // namespace infiniops::cpu
