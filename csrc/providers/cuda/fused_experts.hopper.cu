#include "providers/cuda/gemm/quantized/decoded_weights.cuh"
#include "providers/cuda/grouped/hopper.cuh"

namespace infiniops::cuda::grouped {
namespace {

// Each height takes long to compile, so experts have fewer than a gemm.
template <class Decode, bool kFine>
struct ExpertWeights : gemm::quantized::DecodedWeights<Decode, kFine> {
  static constexpr bool HasTileRows(int rows) {
    return rows <= kMostQuantizedRows &&
           (rows % 64 == 0 || (!kFine && (rows == 16 || rows == 160)));
  }
};

}  // namespace

Status MultiplyOnHopper(const Grouped<QuantizedGemm>& product, const Context& context) {
  const QuantizedGemm& op = product.fold.gemm;
  return gemm::quantized::DispatchDecoder(op, [&](auto decoder, auto is_fine) {
    using Decode = typename decltype(decoder)::type;
    using Weights = ExpertWeights<Decode, decltype(is_fine)::value>;
    return hopper::LaunchGrouped<typename Decode::T, Weights>(product, LayerOf(op.layer, op.values),
                                                              context);
  });
}

}  // namespace infiniops::cuda::grouped
