#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

// The ForEach body of a copy within one dtype.
template <class Unit>
struct Move {
  Rows<const Unit> from;
  Rows<Unit> to;

  __device__ void operator()(int64_t row, int64_t column) const {
    to[row][column] = from[row][column];
  }
};

// The ForEach body of a copy between two float dtypes.
template <class From, class To, int kWidth>
struct Convert {
  Rows<const From> from;
  Rows<To> to;

  __device__ void operator()(int64_t row, int64_t column) const {
    const auto values = Packet<From, kWidth>::Load(from[row], column);
    Packet<To, kWidth> converted;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) converted.Set(i, values[i]);
    converted.Store(to[row], column);
  }
};

template <class From, class To>
Status RunConvert(const Copy::Views& views, const Context& context) {
  const auto launch = [&](auto width) {
    return ForEach(context, views.to.shape.DropLast().count(), views.to.shape[-1] / width,
                   Convert<From, To, decltype(width)::value>{views.from.rows<const From>(),
                                                             views.to.rows<To>()});
  };
  constexpr int kWidth = kPacketBytes / std::max(sizeof(From), sizeof(To));
  const bool wide = views.from.RowsAlignedTo(kWidth * sizeof(From)) &&
                    views.to.RowsAlignedTo(kWidth * sizeof(To));
  return wide ? launch(Constant<kWidth>{}) : launch(Constant<1>{});
}

}  // namespace

Status Run(const Copy& op, const Context& context) {
  const Copy::Views views = op.views();
  if (op.src.dtype != op.out.dtype) {
    return DispatchFloat(op.src.dtype, [&](auto from) {
      return DispatchFloat(op.out.dtype, [&](auto to) {
        return RunConvert<typename decltype(from)::type, typename decltype(to)::type>(views,
                                                                                      context);
      });
    });
  }
  const auto launch = [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    return ForEach(context, views.to.shape.DropLast().count(), UnitsPerRow<Unit>(views.to),
                   Move<Unit>{views.from.rows<const Unit>(), views.to.rows<Unit>()});
  };
  return DispatchUnit(launch, views.from, views.to);
}

}  // namespace infiniops::cuda
