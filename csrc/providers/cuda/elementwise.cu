#include "providers/cuda/elementwise/kernel.cuh"

namespace infiniops::cuda {
namespace interpreter {
namespace {

// With many elements, a thread takes this many, to spread the cost of decoding an instruction.
constexpr int kMostElements = 16;

Format FormatOf(DType dtype) {
  if (dtype == Elementwise::kBool) return Format::kBool;
  if (dtype == DType::kFloat32) return Format::kFloat32;
  return dtype == DType::kFloat16 ? Format::kFloat16 : Format::kBFloat16;
}

bool StartOnMultiples(const Rows<const char>& rows, int bytes) {
  int64_t bits = reinterpret_cast<intptr_t>(rows.data);
  for (int level = 0; level < rows.levels; ++level) bits |= rows.strides[level];
  return bits % bytes == 0;
}

template <int kWidth, int kPackets>
Status LaunchInterpreter(const Elementwise& op, const Elementwise::Layout& layout,
                         const Context& context) {
  using Operands = ThreadOperands<kWidth, kPackets>;
  const elementwise::Program& program = op.program;
  const auto input_unit = [&](int input) { return input * kPackets; };
  const auto temporary_unit = [&](int temporary) {
    return input_unit(program.inputs()) +
           temporary * Operands::kElements / Operands::kFloatsPerUnit;
  };

  Params params = {};
  params.columns = layout.columns;
  params.packets_per_row = CeilDiv(layout.columns, kWidth);
  params.packets = layout.rows * params.packets_per_row;
  for (int i = 0; i < program.inputs(); ++i) {
    Input& input = params.inputs[params.input_count++];
    input.rows = layout.inputs[i].rows;
    input.step = layout.inputs[i].step;
    input.first_unit = input_unit(i);
    input.element_bytes = SizeOf(op.inputs[i].dtype);
    const int bytes = kWidth * input.element_bytes;
    input.has_packets = input.step == 1 && bytes >= 8 && StartOnMultiples(input.rows, bytes);
  }
  // A thread waits for each gather, so the asynchronous copies start first.
  std::partition(params.inputs, params.inputs + params.input_count,
                 [](const Input& input) { return input.has_packets; });
  for (int i = 0; i < program.outputs(); ++i) {
    Output& output = params.outputs[i];
    output.data = op.outputs[i].as<char>();
    output.has_packets =
        reinterpret_cast<uintptr_t>(output.data) % (kWidth * SizeOf(op.outputs[i].dtype)) == 0 &&
        (layout.rows == 1 || layout.columns % kWidth == 0);
  }
  for (const elementwise::Instruction& given : program) {
    Instruction& resolved = params.instructions[params.instruction_count++];
    resolved = {given.opcode, Format::kConstant, given.index, given.constant};
    if (given.opcode == Opcode::kStore) {
      resolved.format = FormatOf(op.outputs[given.index].dtype);
    } else if (given.source == elementwise::Source::kInput) {
      resolved.format = FormatOf(op.inputs[given.index].dtype);
      resolved.place = input_unit(given.index);
    } else if (given.source == elementwise::Source::kTemporary) {
      resolved.format = Format::kFloat32;
      resolved.place = temporary_unit(given.index);
    }
  }

  LaunchShape shape{CeilDiv(params.packets, kThreads * kPackets), kThreads};
  shape.shared_bytes = temporary_unit(program.temporaries()) * kThreads * kPacketBytes;
  if (shape.blocks <= context.device.sm_count) shape.carveout = CarveoutOfNeighbours(context);
  return Launch<ElementwiseKernel<kWidth, kPackets>>(context, shape, params);
}

static_assert((elementwise::kMaxInputs + elementwise::kMaxTemporaries) * kMostElements *
                  sizeof(float) * kThreads <=
              kPortableSharedBytes);

template <int kWidth>
Status RunWithWidth(const Elementwise& op, const Context& context) {
  const Elementwise::Layout layout = op.layout();
  // Until every SM has a few blocks, more threads finish sooner than longer ones.
  constexpr int kBlocksPerSm = 4;
  const int64_t many = int64_t{context.device.sm_count} * kBlocksPerSm * kThreads * kMostElements;
  return layout.rows * layout.columns < many
             ? LaunchInterpreter<kWidth, 1>(op, layout, context)
             : LaunchInterpreter<kWidth, kMostElements / kWidth>(op, layout, context);
}

}  // namespace
}  // namespace interpreter

Status Run(const Elementwise& op, const Context& context) {
  // A packet is 16 bytes of the widest dtype, so that a warp's accesses have no gaps.
  const auto is_float32 = [](const Tensor& each) { return each.dtype == DType::kFloat32; };
  const bool has_float32 = std::any_of(op.inputs, op.inputs + op.program.inputs(), is_float32) ||
                           std::any_of(op.outputs, op.outputs + op.program.outputs(), is_float32);
  return has_float32 ? interpreter::RunWithWidth<4>(op, context)
                     : interpreter::RunWithWidth<8>(op, context);
}

}  // namespace infiniops::cuda
