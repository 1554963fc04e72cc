// Interprets an elementwise program a tile at a time: each instruction is one loop over the tile.
#include "providers/cpu/provider.h"
#include "providers/cpu/simd/elements.h"
#include "providers/cpu/simd/functions.h"

namespace infiniops::cpu {
namespace {

using elementwise::Instruction;
using elementwise::Opcode;
using elementwise::Source;

// The 12 tiles of an Interpreter take 24 KB, and so stay in the L1 cache.
constexpr int kTileSize = 512, kTileVectors = kTileSize / kLanes;
using Tile = Floats[kTileVectors];

// A bool, which is true for any byte but 0.
struct Bool {
  uint8_t byte;
};

using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using cpu::Load;
using cpu::Store;

Floats OneWhere(Ints mask) { return Select(mask, Splat(1.0f), Floats{}); }

Floats Load(const Bool* source) {
  Bytes bytes;
  std::memcpy(&bytes, source, sizeof bytes);
  return OneWhere(__builtin_convertvector(bytes, Ints) != 0);
}

void Store(Bool* target, Floats v) {
  const Bytes bytes = __builtin_convertvector((v != 0.0f) & 1, Bytes);
  std::memcpy(target, &bytes, sizeof bytes);
}

template <class Callback>
void DispatchElement(DType dtype, Callback callback) {
  dtype == Elementwise::kBool ? callback(Bool{}) : DispatchFloat(dtype, callback);
}

template <class T>
void LoadTile(const T* source, int64_t step, int size, Floats* tile) {
  const auto gather = [&](int64_t first, int count) {
    T elements[kLanes] = {};
    for (int lane = 0; lane < count; ++lane) elements[lane] = source[(first + lane) * step];
    return Load(elements);
  };
  if (step == 0) return void(std::fill_n(tile, CeilDiv(size, kLanes), gather(0, kLanes)));
  int start = 0;
  if (step == 1) {
    for (; start + kLanes <= size; start += kLanes) *tile++ = Load(source + start);
  }
  for (; start < size; start += kLanes) *tile++ = gather(start, std::min(kLanes, size - start));
}

template <class T>
void StoreTile(const Floats* tile, int size, T* target) {
  int start = 0;
  for (; start + kLanes <= size; start += kLanes) Store(target + start, *tile++);
  if (start == size) return;
  T rest[kLanes];
  Store(rest, *tile);
  std::copy_n(rest, size - start, target + start);
}

template <class T>
Floats Rounded(Floats v) {
  T rounded[kLanes];
  Store(rounded, v);
  return Load(rounded);
}

// The state of one thread.
class Interpreter {
 public:
  Interpreter(const Elementwise& op, const Elementwise::Layout& layout)
      : op_(op), layout_(layout) {}

  void RunTile(int64_t row, int64_t column) {
    size_ = std::min<int64_t>(kTileSize, layout_.columns - column);
    first_ = row * layout_.columns + column;
    for (int i = 0; i < op_.program.inputs(); ++i) {
      const Elementwise::InputRows& input = layout_.inputs[i];
      DispatchElement(op_.inputs[i].dtype, [&](auto element) {
        const auto* source = reinterpret_cast<const decltype(element)*>(input.rows[row]);
        LoadTile(source + column * input.step, input.step, size_, inputs_[i]);
      });
    }
    for (const Instruction& instruction : op_.program) Execute(instruction);
  }

 private:
  int vectors() const { return CeilDiv(size_, kLanes); }

  const Floats* OperandTile(const Instruction& instruction) const {
    return (instruction.source == Source::kInput ? inputs_ : temporaries_)[instruction.index];
  }

  // Calls `body(v, b)` for each vector `b` of the operand.
  template <class Body>
  INFINIOPS_INLINE inline void ForEachOperand(const Instruction& instruction, Body body) {
    const int count = vectors();
    if (instruction.source == Source::kConstant) {
      const Floats constant = Splat(instruction.constant);
      for (int v = 0; v < count; ++v) body(v, constant);
    } else {
      const Floats* const tile = OperandTile(instruction);
      for (int v = 0; v < count; ++v) body(v, tile[v]);
    }
  }

  template <class Function>
  void Combine(const Instruction& instruction, Function function) {
    const Floats* const a = std::exchange(accumulator_, result_);
    ForEachOperand(instruction, [&](int v, Floats b) { result_[v] = function(a[v], b); });
  }

  template <class Function>
  void Map(Function function) {
    const Floats* const a = std::exchange(accumulator_, result_);
    for (int v = 0, count = vectors(); v < count; ++v) result_[v] = function(a[v]);
  }

  void Execute(const Instruction& next) {
    switch (next.opcode) {
      case Opcode::kLoad:
        if (next.source == Source::kConstant) {
          std::fill_n(result_, vectors(), Splat(next.constant));
          accumulator_ = result_;
        } else {
          accumulator_ = OperandTile(next);
        }
        return;
      case Opcode::kTest:
        return ForEachOperand(next, [&](int v, Floats b) { held_[v] = b != 0.0f; });
      case Opcode::kSelect: {
        const Floats* const a = std::exchange(accumulator_, result_);
        return ForEachOperand(next,
                              [&](int v, Floats b) { result_[v] = Select(held_[v], b, a[v]); });
      }
      case Opcode::kAdd:
        return Combine(next, [](Floats a, Floats b) { return a + b; });
      case Opcode::kSub:
        return Combine(next, [](Floats a, Floats b) { return a - b; });
      case Opcode::kSubFrom:
        return Combine(next, [](Floats a, Floats b) { return b - a; });
      case Opcode::kMul:
        return Combine(next, [](Floats a, Floats b) { return a * b; });
      case Opcode::kDiv:
        return Combine(next, [](Floats a, Floats b) { return a / b; });
      case Opcode::kDivInto:
        return Combine(next, [](Floats a, Floats b) { return b / a; });
      case Opcode::kMax:
        return Combine(next, [](Floats a, Floats b) { return Maximum(a, b); });
      case Opcode::kMin:
        return Combine(next, [](Floats a, Floats b) { return Minimum(a, b); });
      case Opcode::kEq:
        return Combine(next, [](Floats a, Floats b) { return OneWhere(a == b); });
      case Opcode::kNe:
        return Combine(next, [](Floats a, Floats b) { return OneWhere(a != b); });
      case Opcode::kLt:
        return Combine(next, [](Floats a, Floats b) { return OneWhere(a < b); });
      case Opcode::kLe:
        return Combine(next, [](Floats a, Floats b) { return OneWhere(a <= b); });
      case Opcode::kGt:
        return Combine(next, [](Floats a, Floats b) { return OneWhere(a > b); });
      case Opcode::kGe:
        return Combine(next, [](Floats a, Floats b) { return OneWhere(a >= b); });
      case Opcode::kKeep:
        std::memmove(temporaries_[next.index], accumulator_, vectors() * sizeof(Floats));
        return;
      case Opcode::kStore: {
        const Tensor& output = op_.outputs[next.index];
        return DispatchElement(output.dtype, [&](auto element) {
          StoreTile(accumulator_, size_, output.as<decltype(element)>() + first_);
        });
      }
      case Opcode::kRoundFloat16:
        return Map([](Floats a) { return Rounded<Half>(a); });
      case Opcode::kRoundBFloat16:
        return Map([](Floats a) { return Rounded<BFloat16>(a); });
      case Opcode::kNeg:
        return Map([](Floats a) { return -a; });
      case Opcode::kAbs:
        return Map([](Floats a) { return Abs(a); });
      case Opcode::kSquare:
        return Map([](Floats a) { return a * a; });
      case Opcode::kSqrt:
        return Map([](Floats a) { return Sqrt(a); });
      case Opcode::kRsqrt:
        return Map([](Floats a) { return 1.0f / Sqrt(a); });
      case Opcode::kExp:
        return Map([](Floats a) { return FullRangeExp(a); });
      case Opcode::kLogistic:
        return Map([](Floats a) { return 1.0f / (1.0f + Exp(-a)); });
      case Opcode::kTanh:
        return Map([](Floats a) { return Tanh(a); });
      case Opcode::kErf:
        return Map([](Floats a) { return Erf(a); });
      case Opcode::kErfc:
        return Map([](Floats a) { return Erfc(a); });
    }
  }

  const Elementwise& op_;
  const Elementwise::Layout& layout_;
  int size_ = 0;       // Of this tile, in elements.
  int64_t first_ = 0;  // Where it starts in the outputs.
  // The last result, or the tile that was loaded, which saves a copy.
  const Floats* accumulator_ = result_;
  Tile result_, inputs_[elementwise::kMaxInputs], temporaries_[elementwise::kMaxTemporaries];
  Ints held_[kTileVectors];  // Where the last test held.
};

}  // namespace

Status Run(const Elementwise& op, const Context& context) {
  const Elementwise::Layout layout = op.layout();
  const int64_t tiles_per_row = CeilDiv(layout.columns, kTileSize);
  // A plain instruction costs about a quarter of what touching an element does.
  const int64_t cost = std::min<int64_t>(layout.columns, kTileSize) *
                       (op.program.inputs() + CeilDiv(op.program.size(), 4));
  return ParallelFor(context, layout.rows * tiles_per_row, cost, [&](int64_t begin, int64_t end) {
    Interpreter interpreter(op, layout);
    for (int64_t tile = begin; tile < end; ++tile)
      interpreter.RunTile(tile / tiles_per_row, tile % tiles_per_row * kTileSize);
  });
}

}  // namespace infiniops::cpu
