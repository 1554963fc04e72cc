#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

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

}  // namespace

Status Run(const Embedding& op, const Context& context) {
  const auto launch = [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    return ForEach(context, op.input.shape.count(), UnitsPerRow<Unit>(op.out),
                   LookUp<Unit>{op.out.rows<Unit>(), op.input.rows<const int32_t>(0),
                                op.weight.rows<const Unit>(), op.weight.shape[0]});
  };
  return DispatchUnit(launch, op.out, op.weight);
}

}  // namespace infiniops::cuda
