// From the sums of a tile to the result, for the kernels that run on `mma`.
#pragma once

#include "providers/cuda/gate.cuh"
#include "providers/cuda/gemm/epilogue.cuh"
#include "providers/cuda/gemm/folded_norm.cuh"
#include "providers/cuda/gemm/quantized/packed.cuh"

namespace infiniops::cuda::gemm::quantized {

template <class T>
struct TileOutput {
  Epilogue<T> epilogue;
  Matrix<char> out;  // The gemm's, or the gate's.
  int width;         // Of the gemm.
  std::optional<Activation> activation;

  static TileOutput Of(const QuantizedGemmFold& fold) {
    return {Epilogue<T>::Of(fold.gemm),
            Matrix<char>::Of(fold.gate ? fold.gate->out : fold.gemm.out),
            static_cast<int>(fold.gemm.width()),
            fold.gate ? std::optional(fold.gate->activation) : std::nullopt};
  }

  // `sums` are for the same `place` in each of the tile's octets.
  __device__ __forceinline__ void Store(const PackedWeights& weights, int row, int tile, int place,
                                        float2 sums) const {
    const int first = weights.OctetOf(tile, 0) * kOctetRows + place;
    const int second = weights.OctetOf(tile, 1) * kOctetRows + place;
    const T* const bias = epilogue.BiasOf(row);
    sums.x = epilogue.Finish(bias, first, sums.x);
    sums.y = epilogue.Finish(bias, min(second, width - 1), sums.y);
    if (activation) {
      sums.x = Gated<T>(*activation, Rounded<T>(sums.x), Rounded<T>(sums.y));
    } else if (second < width) {
      epilogue.Put(out[row], second, sums.y);
    }
    epilogue.Put(out[row], first, sums.x);
  }
};

}  // namespace infiniops::cuda::gemm::quantized
