#include "providers/cpu/provider.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

template <class T>
void LimitNorm(const Embedding& op, T* row) {
  const RowNorm norm{op.norm_type};
  const int64_t width = op.out.shape[-1];
  Floats lanes = Splat(norm.Start());
  ForEachVector(width, [&](int64_t i, int count) {
    const Floats values = Load(row + i, count);
    for (int lane = 0; lane < count; ++lane)
      lanes[lane] = norm.Combine(lanes[lane], norm.Term(values[lane]));
  });
  float total = norm.Start();
  for (int lane = 0; lane < kLanes; ++lane) total = norm.Combine(total, lanes[lane]);
  const float factor = Embedding::Shrinkage(norm.Finish(total), op.max_norm);
  if (factor == 1) return;
  ForEachVector(
      width, [&](int64_t i, int count) { Store(row + i, Load(row + i, count) * factor, count); });
}

}  // namespace

Status Run(const Embedding& op, const Context& context) {
  const auto out = op.out.rows<char>(), weight = op.weight.rows<char>();
  const auto ids = op.input.rows<const int32_t>(0);
  const int64_t tokens = op.input.shape.count();
  const int64_t row_bytes = op.out.shape[-1] * SizeOf(op.out.dtype);
  INFINIOPS_TRY(ForEach(context, tokens, op.out.shape[-1], [&](int64_t token) {
    const int id = *ids[token];
    if (!InRange(id, op.weight.shape[0])) return void(std::memset(out[token], kNanByte, row_bytes));
    std::memcpy(out[token], weight[id], row_bytes);
    if (!op.renormalize) return;
    DispatchFloat(op.out.dtype, [&](auto element) {
      LimitNorm(op, reinterpret_cast<decltype(element)*>(out[token]));
    });
  }));
  // The weights are written last, so that a row which several tokens use shrinks once.
  for (int64_t token = 0; op.renormalize && token < tokens; ++token) {
    const int id = *ids[token];
    if (InRange(id, op.weight.shape[0])) std::memcpy(weight[id], out[token], row_bytes);
  }
  return {};
}

}  // namespace infiniops::cpu
