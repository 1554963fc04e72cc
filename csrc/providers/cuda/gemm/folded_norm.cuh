// A norm that is folded into a gemm's kernel, where every block works it out for itself.
#pragma once

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::gemm {

constexpr int kPacketK = 8;

// Evenly spaced rows. `Rows` would put a long division in the kernel at each use, and a kernel this
// short spends much of its time fetching its instructions.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  static Matrix Of(const Tensor& tensor) { return {tensor.as<T>(), tensor.rows<T>().strides[0]}; }

  __device__ __forceinline__ T* operator[](int row) const { return data + row * stride; }
};

template <class... Tensors>
bool AreMatrices(const Tensors&... tensors) {
  return ((tensors.template rows<char>().levels == 1) && ...);
}

inline bool CanFold(const FusedAddRmsNorm& op) {
  return AreMatrices(op.input, op.residual, op.residual_out) &&
         FitWholePackets(op.input, op.residual, op.weight, op.residual_out);
}

// The norm of a folded norm's `input`.
struct BranchNorm {
  bool present;
  const uint4* weight;  // May be null.
  float epsilon, weight_offset;

  static BranchNorm Of(const std::optional<RmsNorm>& op) {
    if (!op) return {};
    return {true, op->weight.as<const uint4>(), op->epsilon, op->weight_offset};
  }
};

// A folded norm's parameters and arithmetic. Packets stay packed in 32-bit words: as 16-bit
// values, each element would take a register. The weight has the input's dtype.
template <class T>
struct FoldedNorm {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  Matrix<const uint4> input,
      residual;  // The data of each may be null: there is no norm, or a plain one.
  Matrix<uint4> out, sum;
  const uint4* weight;  // May be null.
  int rows, packets;
  float epsilon, weight_offset;

  static FoldedNorm Of(const std::optional<FusedAddRmsNorm>& op) {
    if (!op) return {};
    return {Matrix<const uint4>::Of(op->input),
            Matrix<const uint4>::Of(op->residual),
            Matrix<uint4>::Of(op->input_out),
            Matrix<uint4>::Of(op->residual_out),
            op->weight.as<const uint4>(),
            static_cast<int>(op->input.shape.DropLast().count()),
            static_cast<int>(op->input.shape[-1] / kPacketK),
            op->epsilon,
            op->weight_offset};
  }

  __device__ __forceinline__ bool present() const { return input.data; }

  // One rounding of the exact sum equals a rounding of its float32.
  static __device__ __forceinline__ uint4 Add(uint4 a, uint4 b) {
    const auto add = [](uint32_t a, uint32_t b) {
      return BitCast<uint32_t>(BitCast<Pair>(a) + BitCast<Pair>(b));
    };
    return make_uint4(add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w));
  }

  static __device__ __forceinline__ float Squares(uint4 packet) {
    float squares = 0;
    for (const uint32_t word : {packet.x, packet.y, packet.z, packet.w}) {
      const float2 pair = UnpackPair<T>(word);
      squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
    }
    return squares;
  }

  __device__ __forceinline__ float Scale(float row_squares, float norm_epsilon) const {
    return rsqrtf(__fdividef(row_squares, packets * kPacketK) + norm_epsilon);
  }

  // The factors where there is no weight.
  static __device__ __forceinline__ uint4 Ones() {
    const uint32_t ones = PackPair<T>(1, 1);
    return make_uint4(ones, ones, ones, ones);
  }

  static __device__ __forceinline__ uint4 Scaled(uint4 packet, float scale, uint4 factors,
                                                 float offset) {
    const auto scaled = [&](uint32_t word, uint32_t factor_word) {
      const float2 pair = UnpackPair<T>(word), factor = UnpackPair<T>(factor_word);
      return PackPair<T>(pair.x * scale * (factor.x + offset),
                         pair.y * scale * (factor.y + offset));
    };
    return make_uint4(scaled(packet.x, factors.x), scaled(packet.y, factors.y),
                      scaled(packet.z, factors.z), scaled(packet.w, factors.w));
  }
};

}  // namespace infiniops::cuda::gemm
