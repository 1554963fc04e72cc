// Element types on the device, and packets: the elements of one vectorised load or store.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "providers/cuda/launch.cuh"

namespace infiniops::cuda {

constexpr int kPacketBytes = 16;
constexpr float kLog2E = 1.4426950408889634f;

// A type as a value, which the Dispatch functions pass to their callbacks.
template <class T>
struct Type {
  using type = T;
};
template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class To, class From>
__device__ __forceinline__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// An aligned vector of `kWidth` elements, which one instruction loads or stores.
template <class T, int kWidth>
struct Packet {
  using Raw = Bits<sizeof(T) * kWidth>;

  T values[kWidth];

  // Packet number `index` from `base`, which is aligned to a packet.
  static __device__ __forceinline__ Packet Load(const T* base, int64_t index = 0) {
    const Raw raw = reinterpret_cast<const Raw*>(base)[index];
    return BitCast<Packet>(raw);
  }
  __device__ __forceinline__ void Store(T* base, int64_t index = 0) const {
    reinterpret_cast<Raw*>(base)[index] = BitCast<Raw>(*this);
  }

  __device__ __forceinline__ float operator[](int i) const { return static_cast<float>(values[i]); }
  __device__ __forceinline__ void Set(int i, float value) { values[i] = static_cast<T>(value); }
};

template <class T>
__device__ __forceinline__ float Rounded(float value) {
  return static_cast<float>(static_cast<T>(value));
}

// Two floats rounded to a 16-bit type, `low` at the lower address.
template <class T>
__device__ __forceinline__ uint32_t PackPair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return BitCast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
__device__ __forceinline__ float2 UnpackPair(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(BitCast<__half2>(word));
  } else {
    return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000));
  }
}

template <class Callback>
Status DispatchHalf(DType dtype, Callback callback) {
  if (dtype == DType::kFloat16) return callback(Type<__half>{});
  if (dtype == DType::kBFloat16) return callback(Type<__nv_bfloat16>{});
  return InvalidArgument("the CUDA kernel takes float16 or bfloat16, got ", dtype);
}

template <class Callback>
Status DispatchFloat(DType dtype, Callback callback) {
  return dtype == DType::kFloat32 ? callback(Type<float>{}) : DispatchHalf(dtype, callback);
}

template <class... Tensors>
bool FitWholePackets(const Tensors&... tensors) {
  return (tensors.RowsAlignedTo(kPacketBytes) && ...);
}

// Calls back with the element type and the packet width: 16 bytes' worth if `wide`, else one.
template <class Callback>
Status DispatchPackets(DType dtype, bool wide, Callback callback) {
  return DispatchFloat(dtype, [&](auto type) {
    constexpr int kWidth = kPacketBytes / sizeof(typename decltype(type)::type);
    return wide ? callback(type, Constant<kWidth>{}) : callback(type, Constant<1>{});
  });
}

// For kernels that only move data: calls back with the widest unit that all rows are made of.
template <class Callback, class... Tensors>
Status DispatchUnit(Callback callback, const Tensors&... tensors) {
  const auto fits = [&](int bytes) { return (tensors.RowsAlignedTo(bytes) && ...); };
  if (fits(16)) return callback(Type<Bits<16>>{});
  if (fits(4)) return callback(Type<Bits<4>>{});
  if (fits(2)) return callback(Type<Bits<2>>{});
  return callback(Type<Bits<1>>{});
}

template <class Unit>
int64_t UnitsPerRow(const Tensor& tensor) {
  return tensor.shape[-1] * SizeOf(tensor.dtype) / static_cast<int64_t>(sizeof(Unit));
}

}  // namespace infiniops::cuda
