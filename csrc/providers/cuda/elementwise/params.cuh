// What the elementwise kernel is told.
#pragma once

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda::interpreter {

using elementwise::Opcode;

constexpr int kThreads = 128;

// The element type of an operand. kConstant is for one that its instruction holds.
enum class Format : uint8_t { kConstant, kFloat32, kBFloat16, kFloat16, kBool };

// An instruction whose operand is resolved, so that decoding it takes one 8-byte read.
struct alignas(8) Instruction {
  Opcode opcode;
  Format format;
  uint16_t place;  // The operand's first unit of shared memory, or the number of an output.
  float constant;
};

struct Input {
  int64_t step;    // In elements, from one column to the next.
  int first_unit;  // Of shared memory.
  uint8_t element_bytes;
  bool has_packets;  // Whether each whole packet is contiguous, aligned, and 8 or 16 bytes.
  Rows<const char> rows;
};

struct Output {
  char* data;
  bool has_packets;  // Whether each whole packet is aligned.
};

// What every thread reads comes first, in as few lines of the constant cache as possible.
struct Params {
  int64_t packets, packets_per_row, columns;
  int input_count, instruction_count;
  Output outputs[elementwise::kMaxOutputs];
  Instruction instructions[elementwise::kMaxInstructions];
  Input inputs[elementwise::kMaxInputs];
};

}  // namespace infiniops::cuda::interpreter
