// The kernel of silu_and_mul and the GELU operators.
#pragma once

#include "providers/cuda/for_each.cuh"
#include "providers/cuda/gate.cuh"

namespace infiniops::cuda {

// ForEach's body for one packet.
template <Activation kActivation, class T, int kWidth>
struct GatedPacket {
  Rows<T> out;
  Rows<const T> input;
  int64_t half;

  __device__ void operator()(int64_t row, int64_t column) const {
    const T* source = input[row];
    const auto gate = Packet<T, kWidth>::Load(source, column);
    const auto up = Packet<T, kWidth>::Load(source + half, column);
    Packet<T, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) result.Set(i, Gated<T>(kActivation, gate[i], up[i]));
    result.Store(out[row], column);
  }
};

template <Activation kActivation>
Status RunGated(const GatedActivation& op, const Context& context) {
  return DispatchPackets(op.out.dtype, FitWholePackets(op.out, op.input),
                         [&](auto type, auto width) {
                           using T = typename decltype(type)::type;
                           using Body = GatedPacket<kActivation, T, decltype(width)::value>;
                           const int64_t half = op.out.shape[-1];
                           return ForEach(context, op.out.shape.DropLast().count(), half / width,
                                          Body{op.out.rows<T>(), op.input.rows<const T>(), half});
                         });
}

}  // namespace infiniops::cuda
