#include "providers/cuda/gate.cuh"
#include "providers/cuda/gated_activation.cuh"

namespace infiniops::cuda {
namespace {

template <class T>
struct Silu {
  static __device__ __forceinline__ float Times(float gate, float up) {
    return SiluTimes<T>(gate, up);
  }
};

}  // namespace

Status Run(const SiluAndMul& op, const Context& context) { return RunGated<Silu>(op, context); }

}  // namespace infiniops::cuda
