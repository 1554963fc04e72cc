#include "providers/cuda/for_each.cuh"
#include "providers/cuda/gate.cuh"

namespace infiniops::cuda {
namespace {

template <class T, int kWidth>
struct Gate {
  Rows<T> out;
  Rows<const T> input;
  int64_t half;

  __device__ void operator()(int64_t row, int64_t column) const {
    const T* source = input[row];
    const auto gate = Packet<T, kWidth>::Load(source, column);
    const auto up = Packet<T, kWidth>::Load(source + half, column);
    Packet<T, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.Set(i, SiluTimes<T>(gate[i], up[i]));
    result.Store(out[row], column);
  }
};

}  // namespace

Status Run(const SiluAndMul& op, const Context& context) {
  return DispatchPackets(
      op.out.dtype, FitWholePackets(op.out, op.input), [&](auto type, auto width) {
        using T = typename decltype(type)::type;
        const int64_t half = op.out.shape[-1];
        return ForEach(
            context, op.out.shape.DropLast().count(), half / width,
            Gate<T, decltype(width)::value>{op.out.rows<T>(), op.input.rows<const T>(), half});
      });
}

}  // namespace infiniops::cuda
