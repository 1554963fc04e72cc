#include "providers/cuda/gate.cuh"
#include "providers/cuda/gated_activation.cuh"

namespace infiniops::cuda {
namespace {

template <class T>
struct GeluTanh {
  static __device__ __forceinline__ float Times(float gate, float up) {
    const float logit = gate * (GeluTanhAndMul::kLinear + GeluTanhAndMul::kCubic * gate * gate);
    return up * TimesSigmoid<T>(gate, logit);
  }
};

}  // namespace

Status Run(const GeluTanhAndMul& op, const Context& context) {
  return RunGated<GeluTanh>(op, context);
}

}  // namespace infiniops::cuda
