#include <vector>

#include "providers/cpu/parallel.h"
#include "providers/cpu/provider.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

float At(const Tensor& tensor, const char* row, int64_t index) {
  return DispatchFloat(tensor.dtype, [&](auto element) -> float {
    return Load(reinterpret_cast<const decltype(element)*>(row) + index, 1)[0];
  });
}

float Value(const QuantizedGemm& op, const uint32_t* octet, int row, int64_t k) {
  const int pair = k % 32 / 8, word = 4 * row + k % 8 / 2, odd = k % 2;
  if (!op.is_fp8()) return octet[k / 32 * 32 + word] >> 4 * (pair + 4 * odd) & 15;
  const Float8E4M3 value{uint8_t(octet[k / 16 * 32 + word] >> 8 * (pair % 2 * 2 + odd))};
  return Load(&value, 1)[0];
}

}  // namespace

Status Run(const QuantizedGemm& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.values).Read();
  const Tensor bias = op.beta == 0 ? Tensor{} : op.bias();
  const auto values = op.values.rows<const uint32_t>(2);
  const auto scales = op.scales.rows<const char>(2);
  const auto activations = op.a.rows<const char>(), biases = bias.rows<const char>();
  const auto outs = op.out.rows<char>();
  const int shift = op.group_shift();
  const int64_t size_k = op.size_k();
  std::vector<float> x(op.rows() * size_k);
  for (int64_t i = 0; i < op.rows() * size_k; ++i)
    x[i] = At(op.a, activations[i / size_k], i % size_k);
  return ForEach(context, op.width(), op.rows() * size_k, [&](int64_t column) {
    std::vector<float> weights(size_k, kNan);
    for (int64_t k = 0; k < size_k && layer != LayerIndex::kBad; k += 32) {
      const int64_t octet = layer * op.octets() + column / 8;
      const int64_t at = (k / 32 >> shift) * op.scales.shape[-1] + column % 8;
      const float zero = op.has_zeros() ? At(op.scales, scales[octet], at + 8) : 8 * !op.is_fp8();
      const float scale = At(op.scales, scales[octet], at);
      for (int64_t i = k; i < k + 32; ++i)
        weights[i] = (Value(op, values[octet], column % 8, i) - zero) * scale;
    }
    for (int64_t row = 0; row < op.rows(); ++row) {
      Floats sums = {};
      for (int64_t k = 0; k < size_k; k += kLanes)
        sums += Load(&weights[k]) * Load(&x[row * size_k + k]);
      float result = op.alpha * Sum(sums);
      if (bias.present) result += op.beta * At(bias, biases[row], column * bias.stride(-1));
      DispatchFloat(op.out.dtype, [&](auto element) {
        Store(reinterpret_cast<decltype(element)*>(outs[row]) + column, Splat(result), 1);
      });
    }
  });
}

}  // namespace infiniops::cpu
