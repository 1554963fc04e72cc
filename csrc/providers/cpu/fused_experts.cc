// The slots are sorted by expert, and go through the experts in passes of whole blocks. So scratch
// memory stays small, and a token's results are added in the order of their experts.
#include "providers/cpu/experts/routing.h"
#include "providers/cpu/gemm/results.h"
#include "providers/cpu/scratch.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu {
namespace {

constexpr int64_t kMaxPassRows = 4 * RowBlock::kMaxRows;

// An uninitialised temporary matrix.
class ScratchMatrix {
 public:
  ScratchMatrix(DType dtype, int64_t rows, int64_t width)
      : memory_(CeilDiv(rows * width * SizeOf(dtype), sizeof(Floats))),
        all_(Tensor::Dense(memory_.get(), dtype, {rows, width})) {}

  Tensor FirstRows(int64_t rows) const { return Narrow(all_, 0, 0, rows); }

 private:
  const Scratch<Floats> memory_;
  const Tensor all_;
};

// The passes of one call, and the float32 sums that they add to.
class ExpertPasses {
 public:
  ExpertPasses(const FusedExperts& op, int layer, int64_t most_rows, const Context& context)
      : op_(op),
        layer_(layer),
        context_(context),
        inputs_(op.hidden_states.dtype, most_rows, op.hidden()),
        projected_(op.hidden_states.dtype, most_rows, 2 * op.width()),
        gated_(op.hidden_states.dtype, most_rows, op.width()),
        results_(DType::kFloat32, most_rows, op.hidden()),
        sums_(op.tokens() * op.hidden()) {}

  // The blocks' rows count from `slots`.
  Status Add(const Slot* slots, const std::vector<RowBlock>& blocks) {
    const int64_t rows = blocks.back().first_row + blocks.back().rows;
    const Tensor inputs = inputs_.FirstRows(rows), projected = projected_.FirstRows(rows);
    const Tensor gated = gated_.FirstRows(rows), results = results_.FirstRows(rows);
    INFINIOPS_TRY(Gather(inputs, slots));
    INFINIOPS_TRY(Project(projected, inputs, op_.w1, blocks));
    INFINIOPS_TRY(Gate(gated, projected));
    INFINIOPS_TRY(Project(results, gated, op_.w2, blocks));
    return AddWeighted(results, slots);
  }

  Status StoreSums(const std::vector<bool>& is_spoiled) {
    return DispatchFloat(op_.out.dtype, [&](auto element) {
      const auto outs = op_.out.rows<decltype(element)>();
      return ForEach(context_, op_.tokens(), op_.hidden(), [&](int64_t token) {
        if (is_spoiled[token]) std::fill_n(SumsOf(token), op_.hidden(), kNan);
        Convert(SumsOf(token), op_.hidden(), outs[token]);
      });
    });
  }

 private:
  float* SumsOf(int64_t token) { return &sums_[token * op_.hidden()]; }

  Status Gather(const Tensor& inputs, const Slot* slots) const {
    const auto sources = op_.hidden_states.rows<const char>();
    const auto targets = inputs.rows<char>();
    return ForEach(context_, inputs.shape[0], op_.hidden(), [&](int64_t row) {
      std::memcpy(targets[row], sources[slots[row].token], op_.hidden() * SizeOf(inputs.dtype));
    });
  }

  Status Project(const Tensor& out, const Tensor& a, const ExpertMatrices& weights,
                 const std::vector<RowBlock>& blocks) const {
    const auto in_layer = [&](const Tensor& all) {
      return op_.layer.present ? Entry(all, layer_) : all;
    };
    const Tensor values = in_layer(weights.values);
    if (weights.is_quantized())
      return MultiplyQuantizedBlocks(out, a, values, in_layer(weights.scales), blocks, context_);
    return MultiplyDenseBlocks(out, a, values, /*trans_b=*/true, blocks, context_);
  }

  Status Gate(const Tensor& out, const Tensor& input) const {
    const auto run = [&](auto gate) {
      gate.out = out, gate.input = input;
      return Run(gate, context_);
    };
    if (op_.activation() == Activation::kGelu) return run(GeluAndMul{});
    if (op_.activation() == Activation::kGeluTanh) return run(GeluTanhAndMul{});
    return run(SiluAndMul{});
  }

  // Threads divide the columns, since several rows may belong to one token.
  Status AddWeighted(const Tensor& results, const Slot* slots) {
    constexpr int kUnit = 64;
    const int64_t rows = results.shape[0], hidden = op_.hidden();
    return ParallelFor(
        context_, CeilDiv(hidden, kUnit), kUnit * rows, [&](int64_t begin, int64_t end) {
          const int64_t first = begin * kUnit, columns = std::min(end * kUnit, hidden) - first;
          for (int64_t row = 0; row < rows; ++row) {
            const float* const terms = results.as<float>() + row * hidden + first;
            float* const sums = SumsOf(slots[row].token) + first;
            const float weight = slots[row].weight;
            ForEachVector(columns, [&](int64_t i, int count) {
              Store(sums + i, Load(sums + i, count) + weight * Load(terms + i, count), count);
            });
          }
        });
  }

  const FusedExperts& op_;
  const int layer_;
  const Context& context_;
  const ScratchMatrix inputs_, projected_, gated_, results_;
  std::vector<float> sums_;
};

}  // namespace

Status Run(const FusedExperts& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.w1.values).Read();
  if (layer == LayerIndex::kBad) return FillWithNan(Product{op.out, {}, {}, {}}, context);
  const Routing routing(op);
  ExpertPasses passes(op, layer, std::min<int64_t>(routing.slots.size(), kMaxPassRows), context);
  std::vector<RowBlock> pass;
  for (auto block = routing.blocks.begin(); block != routing.blocks.end(); pass.clear()) {
    const int64_t first = block->first_row;
    for (; block != routing.blocks.end() && block->first_row + block->rows - first <= kMaxPassRows;
         ++block) {
      pass.push_back({block->matrix, block->first_row - first, block->rows});
    }
    INFINIOPS_TRY(passes.Add(&routing.slots[first], pass));
  }
  return passes.StoreSums(routing.is_spoiled);
}

}  // namespace infiniops::cpu
