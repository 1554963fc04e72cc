// Where the operands of quantized_gemm's kernels are.
#pragma once

#include "providers/cpu/gemm/problem.h"
#include "providers/cpu/quantized_gemm/activations.h"

namespace infiniops::cpu {

// The sizes and operands of one call.
class QuantizedProblem {
 public:
  static constexpr int kOctetRows = QuantizedGemm::kOctetRows;

  const int64_t rows, width, chunks;
  const int group_shift;
  const TiledActivations activations;

  QuantizedProblem(const QuantizedGemm& op, int layer)
      : rows(op.rows()),
        width(op.width()),
        chunks(op.chunks()),
        group_shift(op.group_shift()),
        activations(op),
        op_(op),
        group_bytes_(op.scales.shape[-1] * SizeOf(op.scales.dtype)),
        values_(op.values.rows<const uint32_t>(2)[layer * op.octets()]),
        scales_(op.scales.rows<const char>(2)[layer * op.octets()]),
        value_stride_(op.values.stride(-3)),
        scale_stride_(op.scales.stride(-3) * SizeOf(op.scales.dtype)),
        widen_(
            DispatchFloat(op.scales.dtype, [](auto element) { return &Widen<decltype(element)>; })),
        results_(op) {}

  // The octet of a column. Past the edge, the last one again.
  int64_t OctetOf(int64_t column) const { return std::min(column, width - 1) / kOctetRows; }

  const uint32_t* Values(int64_t octet) const { return values_ + octet * value_stride_; }

  // Converts some groups' scales and zeros to float32. It writes whole vectors.
  void WidenScales(int64_t octet, int64_t first_group, int64_t groups, float* target) const {
    widen_(Scales(octet, first_group), groups * op_.scales.shape[-1], target);
  }

  void PrefetchScales(int64_t octet, int64_t first_group, int64_t groups) const {
    const uintptr_t begin = AddressOf(Scales(octet, first_group));
    for (uintptr_t line = begin & -kLineBytes; line < begin + groups * group_bytes_;
         line += kLineBytes)
      PrefetchChunk<char>(line);
  }

  void StoreResults(int64_t row, int64_t first_column, int columns, const Floats* sums) const {
    DispatchFloat(op_.a.dtype, [&](auto element) {
      results_.Write<decltype(element)>(row, first_column, columns, FloatsOf(sums));
    });
  }

 private:
  template <class T>
  static void Widen(const char* source, int64_t size, float* target) {
    ForEachVector(size, [&](int64_t i, int count) INFINIOPS_INLINE {
      Store(target + i, Load(reinterpret_cast<const T*>(source) + i, count));
    });
  }

  const char* Scales(int64_t octet, int64_t group) const {
    return scales_ + octet * scale_stride_ + group * group_bytes_;
  }

  const QuantizedGemm& op_;
  const int64_t group_bytes_;
  const uint32_t* const values_;
  const char* const scales_;
  const int64_t value_stride_, scale_stride_;
  void (*const widen_)(const char*, int64_t, float*);
  const ResultWriter results_;
};

}  // namespace infiniops::cpu
