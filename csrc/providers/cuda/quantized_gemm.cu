#include "providers/cuda/gemm/hopper/multiply.cuh"
#include "providers/cuda/gemm/many_rows/multiply.cuh"
#include "providers/cuda/gemm/quantized/streaming.cuh"
#include "providers/cuda/gemm/quantized/tiled.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda {
namespace {

namespace quantized = gemm::quantized;

Status ExpectKernel(const QuantizedGemm& op) {
  if (!FitWholePackets(op.a, op.values, op.scales) || !gemm::AreMatrices(op.a, op.out)) {
    return InvalidArgument("the CUDA kernels need evenly spaced rows that start on 16 bytes");
  }
  if (op.size_k() > quantized::kMaxK) {
    return InvalidArgument("K must be at most ", quantized::kMaxK, ", got ", op.size_k());
  }
  return ExpectCountFits("each side of the product", std::max(op.rows(), op.width()));
}

// The tensor cores take 128 values along K at a time, which must share their scale.
bool RoundsActivations(const QuantizedGemm& op, const Device& device) {
  return device.wgmma && op.is_fp8() && !quantized::ScaleFormat::Of(op).is_fine() &&
         op.rounds_activations && op.rows() > QuantizedWorkspace::kFewRows && !op.values.empty();
}

Status RunTiled(const QuantizedGemmFold& fold, const Context& context) {
  const int64_t rows = fold.gemm.rows();
  const int tile_rows = rows <= 16 ? 16 : rows <= 96 ? 32 : 64;
  return quantized::DispatchTiledShape(fold.gemm, tile_rows, [&](auto shape) {
    using Shape = decltype(shape);
    return quantized::LaunchTiled<typename Shape::Decode::T, Shape>(fold, context);
  });
}

}  // namespace

bool Takes(const QuantizedGemmFold& fold, const Device& device) {
  const QuantizedGemm& op = fold.gemm;
  if (op.a.dtype == DType::kFloat32 || !ExpectKernel(op).ok()) return false;
  if (fold.gate &&
      (op.octets() % 2 || op.out.dtype != op.a.dtype || !gemm::AreMatrices(fold.gate->out))) {
    return false;
  }
  if (!fold.norm) return true;
  if (!gemm::CanFold(*fold.norm)) return false;
  if (RoundsActivations(op, device)) return gemm::many_rows::RoundingTakesNorms(fold);
  // In the split-K kernel, a norm measured slower than as a kernel of its own.
  return quantized::PlanStreaming(op, device) &&
         (!fold.branch_norm || FitWholePackets(fold.branch_norm->weight));
}

Status Run(const QuantizedGemmFold& fold, const Context& context) {
  const QuantizedGemm& op = fold.gemm;
  const bool leads = context.streaming_launches % 2 == 0;
  if (const auto plan = quantized::PlanStreaming(op, context.device, leads)) {
    return quantized::RunStreaming(fold, *plan, context);
  }
  // TMA cannot describe a stack of no layers.
  if (!context.device.wgmma || op.values.empty()) return RunTiled(fold, context);
  if (op.rows() <= QuantizedWorkspace::kFewRows) return gemm::hopper::Multiply(fold, context);
  return RoundsActivations(op, context.device) ? gemm::many_rows::MultiplyRounded(fold, context)
                                               : gemm::many_rows::MultiplyDecoded(fold, context);
}

Status Run(const QuantizedGemm& op, const Context& context) {
  INFINIOPS_TRY(ExpectKernel(op));
  return Run(QuantizedGemmFold{{}, op}, context);
}

}  // namespace infiniops::cuda
