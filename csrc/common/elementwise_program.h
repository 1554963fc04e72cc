// The program of the elementwise operator, for an accumulator machine that computes in float32.
//
// Its text is a list of instructions, such as `load i0;mul #3f000000;tanh;store`. An operand is an
// input `i<n>`, a temporary `t<n>`, or `#` and the bits of a float32 in hexadecimal. A bool is 0 or
// 1. infiniops_jax/fusion/elementwise/assembler.py writes these programs, within the same limits.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>
#include <iterator>
#include <string_view>

#include "common/indexing.h"
#include "common/status.h"

namespace infiniops::elementwise {

constexpr int kMaxInputs = 6, kMaxOutputs = 4, kMaxTemporaries = 4, kMaxInstructions = 48;

// Below, `a` is the accumulator and `b` the operand. Most set `a` to what their name says.
enum class Opcode : uint8_t {
  // These read an operand.
  kLoad,    // a = b.
  kTest,    // Remembers where b is not 0.
  kSelect,  // a = b, where the last test held.
  kAdd,
  kSub,
  kSubFrom,  // b - a.
  kMul,
  kDiv,
  kDivInto,  // b / a.
  kMax,      // These two pass on a NaN, and put -0 below 0.
  kMin,
  kEq,
  kNe,
  kLt,
  kLe,
  kGt,
  kGe,
  // This writes `a` to its operand, a temporary.
  kKeep,
  // These have no operand.
  kStore,  // Writes `a` to the next output, rounded to that output's dtype.
  kRoundFloat16,
  kRoundBFloat16,
  kNeg,
  kAbs,
  kSquare,
  kSqrt,
  kRsqrt,
  kExp,
  kLogistic,
  kTanh,
  kErf,
  kErfc,
};

constexpr std::string_view kOpcodeNames[] = {"load",
                                             "test",
                                             "select",
                                             "add",
                                             "sub",
                                             "sub_from",
                                             "mul",
                                             "div",
                                             "div_into",
                                             "max",
                                             "min",
                                             "eq",
                                             "ne",
                                             "lt",
                                             "le",
                                             "gt",
                                             "ge",
                                             "keep",
                                             "store",
                                             "round_float16",
                                             "round_bfloat16",
                                             "neg",
                                             "abs",
                                             "square",
                                             "sqrt",
                                             "rsqrt",
                                             "exp",
                                             "logistic",
                                             "tanh",
                                             "erf",
                                             "erfc"};
static_assert(std::size(kOpcodeNames) == static_cast<size_t>(Opcode::kErfc) + 1);

INFINIOPS_HOST_DEVICE constexpr bool ReadsOperand(Opcode opcode) { return opcode < Opcode::kKeep; }

// What an instruction's operand is.
enum class Source : uint8_t { kNone, kConstant, kInput, kTemporary };

struct Instruction {
  Opcode opcode = Opcode::kLoad;
  Source source = Source::kNone;
  uint8_t index = 0;  // Of the input, the temporary, or the output of a store.
  float constant = 0;
};

// A checked program. It reads no accumulator, temporary or test that it has not set.
class Program {
 public:
  Status Parse(std::string_view text) {
    while (!text.empty()) {
      if (size_ == kMaxInstructions) {
        return InvalidArgument("`program` must have at most ", kMaxInstructions, " instructions");
      }
      const std::string_view line = TakeUntil(';', text);
      if (const char* need = Append(line)) {
        return InvalidArgument("instruction ", size_, " of `program` must ", need, ", got '", line,
                               "'");
      }
    }
    return outputs_ ? Status() : InvalidArgument("`program` must store an output");
  }

  const Instruction* begin() const { return instructions_; }
  const Instruction* end() const { return instructions_ + size_; }
  int size() const { return size_; }
  // Each is one more than the highest number in use.
  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  int temporaries() const { return temporaries_; }

 private:
  static std::string_view TakeUntil(char separator, std::string_view& text) {
    const std::string_view taken = text.substr(0, text.find(separator));
    text.remove_prefix(std::min(text.size(), taken.size() + 1));
    return taken;
  }

  // These return what is wrong, if anything, as the words after "must".
  const char* Append(std::string_view line) {
    const auto name =
        std::find(std::begin(kOpcodeNames), std::end(kOpcodeNames), TakeUntil(' ', line));
    if (name == std::end(kOpcodeNames)) return "have a known name";
    Instruction made{static_cast<Opcode>(name - std::begin(kOpcodeNames))};
    if (size_ == 0 && made.opcode != Opcode::kLoad) return "be a load";
    if (made.opcode == Opcode::kSelect && !has_tested_) return "come after a test";
    has_tested_ |= made.opcode == Opcode::kTest;
    if (made.opcode <= Opcode::kKeep) {
      if (const char* need = ReadOperand(line, made)) return need;
    } else if (!line.empty()) {
      return "have no operand";
    }
    if (made.opcode == Opcode::kStore) {
      if (outputs_ == kMaxOutputs) return "stay within the limit on outputs";
      made.index = outputs_++;
    }
    instructions_[size_++] = made;
    return nullptr;
  }

  const char* ReadOperand(std::string_view text, Instruction& made) {
    if (text.empty()) return "have an operand";
    uint32_t number = 0;
    const char* const end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + 1, end, number, 16);
    if (error != std::errc() || stop != end) return "have a number in its operand";
    const bool writes = made.opcode == Opcode::kKeep;
    if (text[0] == 't' && number < kMaxTemporaries) {
      if (!writes && !(kept_ >> number & 1)) return "read a temporary that was kept";
      kept_ |= 1 << number;
      made.source = Source::kTemporary, made.index = number;
      temporaries_ = std::max(temporaries_, made.index + 1);
    } else if (text[0] == 'i' && number < kMaxInputs && !writes) {
      made.source = Source::kInput, made.index = number;
      inputs_ = std::max(inputs_, made.index + 1);
    } else if (text[0] == '#' && !writes) {
      made.source = Source::kConstant;
      std::memcpy(&made.constant, &number, sizeof number);
    } else {
      return writes ? "write a temporary" : "read an input, a temporary or a constant";
    }
    return nullptr;
  }

  Instruction instructions_[kMaxInstructions];
  int size_ = 0, inputs_ = 0, outputs_ = 0, temporaries_ = 0;
  unsigned kept_ = 0;  // A bit for each temporary.
  bool has_tested_ = false;
};

}  // namespace infiniops::elementwise
