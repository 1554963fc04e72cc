#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

// The ForEach body that copies each token's row of the table.
template <class Unit>
struct LookUp {
  Rows<Unit> out;
  Rows<const int32_t> ids;
  Rows<const Unit> weight;
  int64_t vocabulary;

  __device__ void operator()(int64_t token, int64_t column) const {
    const int id = *ids[token];
    Unit unit;
    memset(&unit, kNanByte, sizeof unit);
    if (InRange(id, vocabulary)) unit = weight[id][column];
    out[token][column] = unit;
  }
};

constexpr int kLimitWarps = 8;

// The parameters of LimitNormKernel.
template <class T>
struct LimitParams {
  Rows<T> out, weight;
  Rows<const int32_t> ids;
  int64_t tokens, width, vocabulary;
  RowNorm norm;
  float max_norm;
};

// A warp shrinks one token's copy of its row, then writes that back. So a row which several
// tokens use shrinks once: they all write the same bits.
template <class T>
__global__ void __launch_bounds__(kLimitWarps* kWarpSize)
    LimitNormKernel(const __grid_constant__ LimitParams<T> params) {
  BeginKernel();
  const int64_t token = int64_t{blockIdx.x} * kLimitWarps + threadIdx.y;
  if (token >= params.tokens) return;
  const int id = *params.ids[token];
  if (!InRange(id, params.vocabulary)) return;
  T *const row = params.out[token], *const stored = params.weight[id];
  const RowNorm& norm = params.norm;
  float total = norm.Start();
  for (int64_t i = threadIdx.x; i < params.width; i += kWarpSize) {
    total = norm.Combine(total, norm.Term(static_cast<float>(row[i])));
  }
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    total = norm.Combine(total, __shfl_xor_sync(kFullWarp, total, step));
  }
  const float factor = Embedding::Shrinkage(norm.Finish(total), params.max_norm);
  for (int64_t i = threadIdx.x; factor != 1 && i < params.width; i += kWarpSize) {
    stored[i] = row[i] = static_cast<T>(static_cast<float>(row[i]) * factor);
  }
}

Status LimitNorms(const Embedding& op, const Context& context) {
  return DispatchFloat(op.out.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const LimitParams<T> params{
        op.out.rows<T>(),       op.weight.rows<T>(), op.input.rows<const int32_t>(0),
        op.input.shape.count(), op.weight.shape[1],  op.weight.shape[0],
        {op.norm_type},         op.max_norm};
    return Launch<LimitNormKernel<T>>(
        context, {CeilDiv(params.tokens, kLimitWarps), dim3(kWarpSize, kLimitWarps)}, params);
  });
}

}  // namespace

Status Run(const Embedding& op, const Context& context) {
  const auto launch = [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    return ForEach(context, op.input.shape.count(), UnitsPerRow<Unit>(op.out),
                   LookUp<Unit>{op.out.rows<Unit>(), op.input.rows<const int32_t>(0),
                                op.weight.rows<const Unit>(), op.weight.shape[0]});
  };
  INFINIOPS_TRY(DispatchUnit(launch, op.out, op.weight));
  return op.renormalize ? LimitNorms(op, context) : Status();
}

}  // namespace infiniops::cuda
