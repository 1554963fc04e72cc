#include "providers/cuda/gated_activation.cuh"

namespace infiniops::cuda {
namespace {

template <class T>
struct Gelu {
  static __device__ __forceinline__ float Times(float gate, float up) {
    // Through erfc, since 1 + erf cancels for a negative gate.
    constexpr float kSqrtHalf = 0.707106781f;
    return up * (gate * (0.5f * erfcf(-kSqrtHalf * gate)));
  }
};

}  // namespace

Status Run(const GeluAndMul& op, const Context& context) { return RunGated<Gelu>(op, context); }

}  // namespace infiniops::cuda
