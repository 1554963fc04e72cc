#include "providers/cuda/experts/combine.cuh"
#include "providers/cuda/experts/one_token.cuh"
#include "providers/cuda/gemm/quantized/packed.cuh"
#include "providers/cuda/grouped/multiply.cuh"

namespace infiniops::cuda {
namespace {

using gemm::Matrix;
using gemm::quantized::kMaxK;

Status ExpectKernel(const FusedExperts& op) {
  if (SizeOf(op.hidden_states.dtype) != 2 || op.width() % gemm::kPacketK ||
      !FitWholePackets(op.out, op.hidden_states, op.w1.values, op.w1.scales, op.w2.values,
                       op.w2.scales)) {
    return InvalidArgument(
        "the CUDA kernels take float16 or bfloat16, and rows that are multiples of 16 bytes, got ",
        op.hidden_states.dtype, ' ', op.hidden_states.shape, " and a width of ", op.width());
  }
  if (op.experts() > experts::kMaxExperts || std::max(op.hidden(), op.width()) > kMaxK) {
    return InvalidArgument("the CUDA kernels take up to ", experts::kMaxExperts,
                           " experts with sides of up to ", kMaxK, ", got ", op.w2.values.shape);
  }
  return {};
}

// Multiplies each row of `a` by its expert's matrix. With an activation, `out` is the gate's.
Status Project(const ExpertMatrices& matrices, const Tensor& layer, const Tensor& a,
               const Tensor& out, std::optional<Activation> activation,
               const grouped::TileTable& table, EarlyReads early, const Context& context) {
  const Tensor ungated = Tensor::Dense(nullptr, a.dtype, {a.shape[0], matrices.width()});
  const Product product{activation ? ungated : out, a, {}, layer};
  const auto gate =
      activation ? std::optional(GatedActivation{*activation, out, ungated}) : std::nullopt;
  if (matrices.is_quantized()) {
    const QuantizedGemm op{product, matrices.values, matrices.scales};
    return grouped::Multiply(grouped::Grouped<QuantizedGemm>{{{}, op, gate}, table, early},
                             context);
  }
  const Gemm op{product, matrices.values, /*trans_a=*/false, /*trans_b=*/true};
  return grouped::Multiply(grouped::Grouped<Gemm>{{{}, op, gate}, table, early}, context);
}

Status RunExperts(const FusedExperts& op, const experts::FoldedRouter& router,
                  const Context& context) {
  const int64_t slots = op.tokens() * op.topk();
  const grouped::ExpertsWorkspace layout(slots, op.experts(), op.hidden(), op.width());
  INFINIOPS_TRY(ExpectWorkspace(context, layout.bytes));
  char* const workspace = context.workspace.as<char>();
  const DType dtype = op.hidden_states.dtype;
  const Tensor sorted =
      Tensor::Dense(workspace + layout.sorted_at, dtype, {layout.rows, op.hidden()});
  const Tensor gated = Tensor::Dense(workspace + layout.gated_at, dtype, {layout.rows, op.width()});
  if (op.tokens() == 1 && slots > 0 && slots <= experts::kMostSlotsOfOneToken) {
    return experts::RunOneToken(op, router, gated, context);
  }
  const int capacity =
      grouped::CapacityFor(slots, op.experts(), op.tokens(),
                           op.w1.is_quantized() || op.w2.is_quantized(), context.device);
  const experts::Routing routing{Matrix<const int32_t>::Of(op.topk_ids),
                                 static_cast<int>(op.tokens()),
                                 static_cast<int>(slots),
                                 static_cast<int>(op.experts()),
                                 Divisor::Of(op.topk()),
                                 LayerOf(op.layer, op.w1.values),
                                 grouped::TileTable::In(workspace, slots, op.experts(), capacity),
                                 reinterpret_cast<int32_t*>(workspace + layout.slot_rows_at),
                                 Matrix<const uint4>::Of(op.hidden_states),
                                 Matrix<uint4>::Of(sorted),
                                 static_cast<int>(UnitsPerRow<uint4>(sorted))};

  INFINIOPS_TRY(experts::Route(routing, router, context));
  // The first product waits before it lets any later kernel start, so those may read the routing
  // early.
  const bool multiplies = slots > 0 && !op.w1.values.empty();
  const EarlyReads early{multiplies &&
                         EarlyReads::Of(context, op.w2.values, op.w2.scales, op.layer).allowed};
  if (multiplies) {
    INFINIOPS_TRY(
        Project(op.w1, op.layer, sorted, gated, op.activation(), routing.table, {false}, context));
    INFINIOPS_TRY(Project(op.w2, op.layer, gated, sorted, {}, routing.table, early, context));
  }
  return experts::Combine(op, routing, early, context);
}

}  // namespace

bool Takes(const ExpertsFold& fold, const Device&) {
  const FusedExperts& op = fold.experts;
  return op.tokens() <= experts::kFoldedTokens && experts::AreFew(op.tokens(), op.topk()) &&
         ExpectKernel(op).ok();
}

Status Run(const ExpertsFold& fold, const Context& context) {
  return RunExperts(fold.experts, experts::FoldedRouter::Of(fold.router), context);
}

Status Run(const FusedExperts& op, const Context& context) {
  INFINIOPS_TRY(ExpectKernel(op));
  return RunExperts(op, {}, context);
}

}  // namespace infiniops::cuda
