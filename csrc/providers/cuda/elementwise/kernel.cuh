// Interprets an elementwise program. The accumulator is in registers. Every thread takes the same
// branches, and decodes each instruction once for all its elements.
#pragma once

#include "providers/cuda/elementwise/operands.cuh"

namespace infiniops::cuda::interpreter {

template <int kElements, class Function>
__device__ __forceinline__ void Update(float (&accumulator)[kElements], Function function) {
#pragma unroll
  for (int e = 0; e < kElements; ++e) accumulator[e] = function(e);
}

// For the instructions that read an operand, `b`. Bit e of `held` is the last test of element e.
template <int kElements>
__device__ __forceinline__ void Combine(Opcode opcode, float (&a)[kElements],
                                        const float (&b)[kElements], unsigned& held) {
  // fmaxf and fminf put -0 below 0, but pass over a NaN.
  const auto or_nan = [&](int e, float result) {
    return isnan(a[e]) || isnan(b[e]) ? NAN : result;
  };
  switch (opcode) {
    case Opcode::kTest:
      held = 0;
#pragma unroll
      for (int e = 0; e < kElements; ++e) held |= unsigned{b[e] != 0.0f} << e;
      return;
    case Opcode::kSelect:
      return Update(a, [&](int e) { return held >> e & 1 ? b[e] : a[e]; });
    case Opcode::kAdd:
      return Update(a, [&](int e) { return a[e] + b[e]; });
    case Opcode::kSub:
      return Update(a, [&](int e) { return a[e] - b[e]; });
    case Opcode::kSubFrom:
      return Update(a, [&](int e) { return b[e] - a[e]; });
    case Opcode::kMul:
      return Update(a, [&](int e) { return a[e] * b[e]; });
    case Opcode::kDiv:
      return Update(a, [&](int e) { return a[e] / b[e]; });
    case Opcode::kDivInto:
      return Update(a, [&](int e) { return b[e] / a[e]; });
    case Opcode::kMax:
      return Update(a, [&](int e) { return or_nan(e, fmaxf(a[e], b[e])); });
    case Opcode::kMin:
      return Update(a, [&](int e) { return or_nan(e, fminf(a[e], b[e])); });
    case Opcode::kEq:
      return Update(a, [&](int e) { return a[e] == b[e]; });
    case Opcode::kNe:
      return Update(a, [&](int e) { return a[e] != b[e]; });
    case Opcode::kLt:
      return Update(a, [&](int e) { return a[e] < b[e]; });
    case Opcode::kLe:
      return Update(a, [&](int e) { return a[e] <= b[e]; });
    case Opcode::kGt:
      return Update(a, [&](int e) { return a[e] > b[e]; });
    case Opcode::kGe:
      return Update(a, [&](int e) { return a[e] >= b[e]; });
    default:
      __builtin_unreachable();
  }
}

template <class T, int kElements>
__device__ __forceinline__ void RoundTo(float (&a)[kElements]) {
#pragma unroll
  for (int e = 0; e < kElements; e += 2) {
    const float2 pair = UnpackPair<T>(PackPair<T>(a[e], a[e + 1]));
    a[e] = pair.x, a[e + 1] = pair.y;
  }
}

// For the instructions that are functions of the accumulator alone.
template <int kElements>
__device__ __forceinline__ void Map(Opcode opcode, float (&a)[kElements]) {
  switch (opcode) {
    case Opcode::kRoundFloat16:
      return RoundTo<__half>(a);
    case Opcode::kRoundBFloat16:
      return RoundTo<__nv_bfloat16>(a);
    case Opcode::kNeg:
      return Update(a, [&](int e) { return -a[e]; });
    case Opcode::kAbs:
      return Update(a, [&](int e) { return fabsf(a[e]); });
    case Opcode::kSquare:
      return Update(a, [&](int e) { return a[e] * a[e]; });
    case Opcode::kSqrt:
      return Update(a, [&](int e) { return sqrtf(a[e]); });
    case Opcode::kRsqrt:
      return Update(a, [&](int e) { return rsqrtf(a[e]); });
    case Opcode::kExp:
      return Update(a, [&](int e) { return expf(a[e]); });
    case Opcode::kLogistic:
      // This division is within 2 units in the last place, or 0 if the result is subnormal.
      return Update(a, [&](int e) { return __fdividef(1.0f, 1.0f + expf(-a[e])); });
    case Opcode::kTanh:
      return Update(a, [&](int e) { return tanhf(a[e]); });
    case Opcode::kErf:
      return Update(a, [&](int e) { return erff(a[e]); });
    case Opcode::kErfc:
      return Update(a, [&](int e) { return erfcf(a[e]); });
    default:
      __builtin_unreachable();
  }
}

template <int kWidth, int kPackets>
__global__ void __launch_bounds__(kThreads)
    ElementwiseKernel(const __grid_constant__ Params params) {
  using Operands = ThreadOperands<kWidth, kPackets>;
  BeginKernel();
  const Operands operands(params);
  if (operands.empty()) return;
  operands.LoadInputs();

  typename Operands::Values accumulator = {};
  unsigned held = 0;
#pragma unroll 1
  for (int index = 0; index < params.instruction_count; ++index) {
    const auto instruction =
        BitCast<Instruction>(reinterpret_cast<const uint2*>(params.instructions)[index]);
    // The commonest come first, and skip the copy of the operand into registers of its own.
    const bool is_constant = instruction.format == Format::kConstant;
    if (is_constant && instruction.opcode == Opcode::kMul) {
      Update(accumulator, [&](int e) { return accumulator[e] * instruction.constant; });
    } else if (is_constant && instruction.opcode == Opcode::kAdd) {
      Update(accumulator, [&](int e) { return accumulator[e] + instruction.constant; });
    } else if (instruction.opcode == Opcode::kLoad) {
      operands.Read(instruction, accumulator);
    } else if (elementwise::ReadsOperand(instruction.opcode)) {
      typename Operands::Values operand;
      operands.Read(instruction, operand);
      Combine(instruction.opcode, accumulator, operand, held);
    } else if (instruction.opcode == Opcode::kStore) {
      operands.Store(instruction, accumulator);
    } else if (instruction.opcode == Opcode::kKeep) {
      operands.Keep(instruction, accumulator);
    } else {
      Map(instruction.opcode, accumulator);
    }
  }
}

}  // namespace infiniops::cuda::interpreter
