#include <cmath>

#include "common/float_order.h"
#include "providers/cpu/provider.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

constexpr int64_t kBlock = 256;

// False only if all the values are below `best`, as they are in most blocks.
template <class T>
bool MayBeat(const T* values, int size, float best) {
  Floats found = {};
  for (int i = 0; i < size; i += kLanes) found = Select(Load(values + i) < best, found, Splat(1));
  return Sum(found) != 0;
}

template <class T>
int64_t FirstLargest(const T* values, int64_t length) {
  int32_t best_rank = ArgmaxRank(-kInfinity);
  int64_t best_index = 0;
  for (int64_t start = 0; start < length; start += kBlock) {
    const int64_t size = std::min(kBlock, length - start);
    if (size == kBlock && !MayBeat(values + start, kBlock, ValueOfRank(best_rank))) continue;
    float block[kBlock];
    Convert(values + start, size, block);
    int32_t top = INT32_MIN;
    for (int64_t i = 0; i < size; ++i) top = std::max(top, ArgmaxRank(block[i]));
    if (top <= best_rank) continue;
    best_rank = top;
    best_index = start;
    while (ArgmaxRank(block[best_index - start]) != top) ++best_index;
  }
  return best_index;
}

template <class T>
float LogSoftmaxAt(const T* values, int64_t length, int64_t largest_index) {
  float largest;
  Convert(values + largest_index, 1, &largest);
  double mass = 0;
  for (int64_t start = 0; start < length; start += kBlock) {
    Floats sums = {};
    ForEachVector(std::min(kBlock, length - start), [&](int64_t i, int count) {
      const Floats weights = Exp(Load(values + start + i, count) - largest);
      if (count == kLanes) sums += weights;
      for (int lane = 0; count < kLanes && lane < count; ++lane) mass += weights[lane];
    });
    mass += Sum(sums);
  }
  return std::isfinite(largest) ? -std::log(mass) : kNan;
}

}  // namespace

Status Run(const Argmax& op, const Context& context) {
  return DispatchFloat(op.input.dtype, [&](auto element) {
    const auto inputs = op.input.rows<const decltype(element)>();
    const auto outs = op.out.rows<char>(0);
    const auto logprobs = op.logprobs.rows<float>(0);
    return ForEach(context, op.out.shape.count(), op.input.shape[-1], [&](int64_t row) {
      const int64_t index = FirstLargest(inputs[row], op.input.shape[-1]);
      if (op.logprobs.present)
        *logprobs[row] = LogSoftmaxAt(inputs[row], op.input.shape[-1], index);
      if (op.out.dtype == DType::kInt64) {
        *reinterpret_cast<int64_t*>(outs[row]) = index;
      } else {
        *reinterpret_cast<int32_t*>(outs[row]) = static_cast<int32_t>(index);
      }
    });
  });
}

}  // namespace infiniops::cpu
