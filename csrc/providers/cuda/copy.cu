#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

template <class Unit>
struct Move {
  Rows<const Unit> from;
  Rows<Unit> to;

  __device__ void operator()(int64_t row, int64_t column) const {
    to[row][column] = from[row][column];
  }
};

}  // namespace

Status Run(const Copy& op, const Context& context) {
  const Copy::Views views = op.views();
  const auto launch = [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    return ForEach(context, views.to.shape.DropLast().count(), UnitsPerRow<Unit>(views.to),
                   Move<Unit>{views.from.rows<const Unit>(), views.to.rows<Unit>()});
  };
  return DispatchUnit(launch, views.from, views.to);
}

}  // namespace infiniops::cuda
