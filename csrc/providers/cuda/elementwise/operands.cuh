// One thread's elements of the elementwise kernel's inputs, temporaries and outputs.
//
// A program names its operands at run time, and registers cannot be indexed. So inputs and
// temporaries live in shared memory, in units of 16 bytes. The threads' units are interleaved,
// which avoids bank conflicts. A thread touches only its own, so there is no barrier.
#pragma once

#include "providers/cuda/elementwise/params.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::interpreter {

// A thread has `kPackets` packets of `kWidth` elements. An input takes one unit for each packet, in
// its own dtype. A temporary takes one for every four elements.
template <int kWidth, int kPackets>
class ThreadOperands {
 public:
  static constexpr int kElements = kWidth * kPackets, kFloatsPerUnit = 4;
  using Values = float[kElements];

  __device__ __forceinline__ explicit ThreadOperands(const Params& params)
      : params_(params), units_(ptx::DynamicShared() + threadIdx.x * kPacketBytes) {
#pragma unroll
    for (int p = 0; p < kPackets; ++p) {
      const int64_t packet = (int64_t{blockIdx.x} * kPackets + p) * kThreads + threadIdx.x;
      const bool is_one_row = params.packets == params.packets_per_row;
      row_[p] = is_one_row ? 0 : static_cast<uint64_t>(packet) / params.packets_per_row;
      column_[p] = (packet - row_[p] * params.packets_per_row) * kWidth;
      count_[p] = packet < params.packets ? min(params.columns - column_[p], int64_t{kWidth}) : 0;
    }
  }

  __device__ __forceinline__ bool empty() const { return count_[0] == 0; }

  // All whole packets of all inputs are in flight at once, and take no registers.
  __device__ __forceinline__ void LoadInputs() const {
#pragma unroll 1
    for (int i = 0; i < params_.input_count; ++i) {
      const Input& input = params_.inputs[i];
#pragma unroll
      for (int p = 0; p < kPackets; ++p) LoadPacket(input, p);
    }
    ptx::CommitCopies();
    ptx::WaitForCopies<0>();
  }

  __device__ __forceinline__ void Read(const Instruction& instruction, Values& values) const {
    if (instruction.format == Format::kConstant) {
#pragma unroll
      for (float& value : values) value = instruction.constant;
    } else if (instruction.format == Format::kFloat32) {
      ReadAs<float, kFloatsPerUnit>(instruction.place, values);
    } else if (instruction.format == Format::kBFloat16) {
      ReadAs<__nv_bfloat16, kWidth>(instruction.place, values);
    } else if (instruction.format == Format::kFloat16) {
      ReadAs<__half, kWidth>(instruction.place, values);
    } else {
      ReadAs<uint8_t, kWidth>(instruction.place, values);
    }
  }

  __device__ __forceinline__ void Keep(const Instruction& instruction, const Values& values) const {
#pragma unroll
    for (int e = 0; e < kElements; e += kFloatsPerUnit) {
      Narrowed<float, kFloatsPerUnit>(values + e)
          .Store(Unit<float>(instruction.place + e / kFloatsPerUnit));
    }
  }

  __device__ __forceinline__ void Store(const Instruction& instruction,
                                        const Values& values) const {
    const Output& output = params_.outputs[instruction.place];
    if (instruction.format == Format::kBFloat16) {
      StoreAs<__nv_bfloat16>(output, values);
    } else if (instruction.format == Format::kFloat16) {
      StoreAs<__half>(output, values);
    } else if (instruction.format == Format::kBool) {
      StoreAs<uint8_t>(output, values);
    } else if constexpr (kHasFloat32) {
      StoreAs<float>(output, values);
    }
  }

 private:
  // Whether an input or an output may be float32.
  static constexpr bool kHasFloat32 = kWidth == kFloatsPerUnit;

  template <class T>
  __device__ __forceinline__ T* Unit(int index) const {
    return reinterpret_cast<T*>(units_ + index * (kThreads * kPacketBytes));
  }

  __device__ __forceinline__ void LoadPacket(const Input& input, int p) const {
    char* const unit = Unit<char>(input.first_unit + p);
    if (count_[p] == 0) {  // Junk could send a division down its slow path.
      *reinterpret_cast<uint4*>(unit) = make_uint4(0, 0, 0, 0);
      return;
    }
    const char* const row = input.rows[row_[p]];
    if (input.has_packets && count_[p] == kWidth) {
      const char* const source = row + column_[p] * input.element_bytes;
      if (input.element_bytes * kWidth == kPacketBytes) {
        ptx::CopyAsync(ptx::SharedAddress(unit), source, /*wanted=*/true);
      } else {
        ptx::CopyHalfAsync(ptx::SharedAddress(unit), source, /*wanted=*/true);
      }
    } else if (input.element_bytes == 2) {
      Gather<uint16_t>(row, input.step, p, unit);
    } else if (input.element_bytes == 1) {
      Gather<uint8_t>(row, input.step, p, unit);
    } else if constexpr (kHasFloat32) {
      Gather<uint32_t>(row, input.step, p, unit);
    }
  }

  // For a repeated, strided, unaligned or partial packet. The last element fills a partial one.
  template <class T>
  __device__ __forceinline__ void Gather(const char* row, int64_t step, int p, char* unit) const {
    const T* source = reinterpret_cast<const T*>(row) + column_[p] * step;
    Packet<T, kWidth> packet;
    if (step == 0) {
      const T repeated = *source;
#pragma unroll
      for (T& value : packet.values) value = repeated;
    } else {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        packet.values[e] = *source;
        if (e + 1 < count_[p]) source += step;
      }
    }
    packet.Store(reinterpret_cast<T*>(unit));
  }

  template <class T, int kPerUnit>
  __device__ __forceinline__ void ReadAs(int first_unit, Values& values) const {
#pragma unroll
    for (int u = 0; u < kElements / kPerUnit; ++u) {
      float* const part = values + u * kPerUnit;
      if constexpr (sizeof(T) == 2) {
        const auto pairs = Packet<uint32_t, kPerUnit / 2>::Load(Unit<uint32_t>(first_unit + u));
#pragma unroll
        for (int e = 0; e < kPerUnit; e += 2) {
          const float2 pair = UnpackPair<T>(pairs.values[e / 2]);
          part[e] = pair.x, part[e + 1] = pair.y;
        }
      } else {
        const auto packet = Packet<T, kPerUnit>::Load(Unit<T>(first_unit + u));
#pragma unroll
        for (int e = 0; e < kPerUnit; ++e)
          part[e] = sizeof(T) == 1 ? packet.values[e] != 0 : packet[e];
      }
    }
  }

  template <class T, int kCount>
  static __device__ __forceinline__ Packet<T, kCount> Narrowed(const float* values) {
    if constexpr (sizeof(T) == 2) {
      Packet<uint32_t, kCount / 2> pairs;
#pragma unroll
      for (int e = 0; e < kCount; e += 2)
        pairs.values[e / 2] = PackPair<T>(values[e], values[e + 1]);
      return BitCast<Packet<T, kCount>>(pairs);
    } else {
      Packet<T, kCount> packet;
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if constexpr (sizeof(T) == 1) {
          packet.values[e] = values[e] != 0.0f;
        } else {
          packet.values[e] = values[e];
        }
      }
      return packet;
    }
  }

  template <class T>
  __device__ __forceinline__ void StoreAs(const Output& output, const Values& values) const {
#pragma unroll
    for (int p = 0; p < kPackets; ++p) {
      const Packet<T, kWidth> packet = Narrowed<T, kWidth>(values + p * kWidth);
      T* const target = reinterpret_cast<T*>(output.data) + row_[p] * params_.columns + column_[p];
      if (output.has_packets && count_[p] == kWidth) {
        packet.Store(target);
      } else {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          if (e < count_[p]) target[e] = packet.values[e];
        }
      }
    }
  }

  const Params& params_;
  char* const units_;
  // Where each packet starts, and how many of its elements exist.
  int64_t row_[kPackets], column_[kPackets];
  int count_[kPackets];
};

}  // namespace infiniops::cuda::interpreter
