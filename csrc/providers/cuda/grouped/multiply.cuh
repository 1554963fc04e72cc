// How grouped_mm and fused_experts call the grouped products.
#pragma once

#include "providers/cuda/grouped/tiles.cuh"

namespace infiniops::cuda::grouped {

// A product whose weights have one more axis, after that of any layers, with a matrix for each
// group. It has no `c` and no norm. If its layer is bad, the table has no tiles.
template <class Op>
struct Grouped {
  ProductFold<Op> fold;
  TileTable table;
  // Whether the table and the weights were complete before the previous kernel let this one start.
  EarlyReads early;
};

// On Hopper, the sums of more rows leave no registers for decoding fine groups.
constexpr int kMostQuantizedRows = 192;

// The capacity of tiles, for groups that are not expected to have more than `most_rows`.
inline int CapacityFor(int64_t rows, int64_t groups, int64_t most_rows, bool is_quantized,
                       const Device& device) {
  const int64_t mean = rows / std::max<int64_t>(groups, 1);
  if (!device.wgmma) {
    if (is_quantized) return most_rows <= 16 ? 16 : mean <= 16 ? 32 : 64;
    return most_rows <= 32 || mean <= 8 ? 32 : 128;
  }
  // Decoding takes as long for a short tile as for a tall one, but short ones let more warps do it.
  if (is_quantized && mean <= kHeightStep / 2) return kHeightStep;
  // Taller tiles leave room for fewer stages, so they are only for groups that are likely to fill
  // them.
  const int64_t likely = std::max<int64_t>(mean + mean / 4, is_quantized && mean <= 32 ? 64 : 128);
  const int64_t greatest = is_quantized ? kMostQuantizedRows : 256;
  return RoundUp(std::min({most_rows, likely, greatest}), kHeightStep);
}

Status MultiplyOnHopper(const Grouped<Gemm>& product, const Context& context);
Status MultiplyOnHopper(const Grouped<QuantizedGemm>& product, const Context& context);
Status MultiplyTiled(const Grouped<Gemm>& product, const Context& context);
Status MultiplyTiled(const Grouped<QuantizedGemm>& product, const Context& context);

template <class Op>
Status Multiply(const Grouped<Op>& product, const Context& context) {
  return context.device.wgmma ? MultiplyOnHopper(product, context)
                              : MultiplyTiled(product, context);
}

}  // namespace infiniops::cuda::grouped
