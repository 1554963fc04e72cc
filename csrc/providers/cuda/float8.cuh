// Conversions to and from the dtypes of fp8 caches.
#pragma once

#include <cuda_fp8.h>

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda {

template <class Element>
constexpr bool kIsFloat8 = sizeof(Element) == 1;

template <class Callback>
Status DispatchFloat8(DType dtype, Callback callback) {
  return dtype == DType::kFloat8E4M3 ? callback(Type<__nv_fp8_e4m3>{})
                                     : callback(Type<__nv_fp8_e5m2>{});
}

// An fp8 cache gets `values / scale`, saturated, and any other the same bits.
template <class Cache, class T, int kWidth>
__device__ __forceinline__ Packet<Cache, kWidth> AsStored(const Packet<T, kWidth>& values,
                                                          float scale) {
  if constexpr (kIsFloat8<Cache>) {
    Packet<Cache, kWidth> stored;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) stored.Set(i, values[i] / scale);
    return stored;
  } else {
    return values;
  }
}

// The low (0) or the high (1) two bytes of `word`. A half holds every fp8 value exactly.
template <class Cache, int kPair>
__device__ __forceinline__ __half2 PairAsHalves(uint32_t word) {
  const uint32_t high_bytes = __byte_perm(word, 0, kPair ? 0x3424 : 0x1404);
  if constexpr (std::is_same_v<Cache, __nv_fp8_e5m2>) return BitCast<__half2>(high_bytes);
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(word >> 16 * kPair), __NV_E4M3);
#else
  // The toolkit emulates that with branches. Here, only a NaN's magnitude carries into the top
  // bit of the exponent, and the product makes up for the different bias.
  const uint32_t magnitude = high_bytes >> 1 & 0x3F803F80;
  const uint32_t nan = (magnitude + 0x00800080) & 0x40004000;
  return __hmul2(BitCast<__half2>((high_bytes & 0x80008000) | magnitude | nan),
                 __float2half2_rn(256.0f));
#endif
}

// Four fp8 values as two pairs of the 16-bit type `T`, exactly.
template <class T, class Cache>
__device__ __forceinline__ uint2 Widen(uint32_t word) {
  const auto pack = [](__half2 halves) {
    if constexpr (std::is_same_v<T, __half>) {
      return BitCast<uint32_t>(halves);
    } else {
      const float2 floats = __half22float2(halves);
      return __byte_perm(BitCast<uint32_t>(floats.x), BitCast<uint32_t>(floats.y), 0x7632);
    }
  };
  return {pack(PairAsHalves<Cache, 0>(word)), pack(PairAsHalves<Cache, 1>(word))};
}

}  // namespace infiniops::cuda
