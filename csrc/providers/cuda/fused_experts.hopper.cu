#include "providers/cuda/gemm/quantized/decoded_weights.cuh"
#include "providers/cuda/grouped/hopper.cuh"

namespace infiniops::cuda::grouped {
namespace {

using gemm::quantized::DecodedWeights;

// Each height takes long to compile, so experts have fewer than a gemm.
template <class Decode, bool kFine>
struct TallWeights : DecodedWeights<Decode, kFine> {
  static constexpr bool HasTileRows(int rows) {
    return rows <= kMostQuantizedRows &&
           (rows % 64 == 0 || (!kFine && (rows == 32 || rows == 160)));
  }
};

// For a decode step. Two blocks then share an SM, since two warpgroups cannot decode as fast as
// memory delivers.
template <class Decode, bool kFine>
struct ShortWeights : DecodedWeights<Decode, kFine> {
  static constexpr bool HasTileRows(int rows) { return rows == kHeightStep; }
  static constexpr int CapacityOf(int) { return kHeightStep; }
};

}  // namespace

Status MultiplyOnHopper(const Grouped<QuantizedGemm>& product, const Context& context) {
  const QuantizedGemm& op = product.fold.gemm;
  return gemm::quantized::DispatchDecoder(op, [&](auto decoder, auto is_fine) {
    using Decode = typename decltype(decoder)::type;
    using T = typename Decode::T;
    constexpr bool kFine = decltype(is_fine)::value;
    const LayerIndex layer = LayerOf(op.layer, op.values);
    return product.table.capacity == kHeightStep
               ? hopper::LaunchGrouped<T, ShortWeights<Decode, kFine>>(product, layer, context)
               : hopper::LaunchGrouped<T, TallWeights<Decode, kFine>>(product, layer, context);
  });
}

}  // namespace infiniops::cuda::grouped
