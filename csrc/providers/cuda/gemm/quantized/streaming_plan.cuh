// How the streaming kernel divides its work and its shared memory.
//
// Two blocks of one kernel on an SM would double its time. So in a chain, kernels take turns in two
// roles. A leader's block has just over half of the shared memory, and its partner's just over half
// of the registers: one of each fits an SM, and two alike do not.
#pragma once

#include "providers/cuda/gemm/quantized/unit_ring.cuh"

namespace infiniops::cuda::gemm::quantized {

constexpr int kStreamingMaxRows = 4;
constexpr int kRingWarps = 12, kStreamingRegisters = 72;
constexpr int kSharedStepBytes = 128;  // Shared memory is allotted in such steps.

// The division of the work, and the offsets within shared memory, where the rings come first.
struct StreamingPlan {
  int blocks;
  bool is_partner;
  int block_tiles, larger_blocks;  // The first blocks have one tile more.
  Divisor warp_units;
  RingShape ring;
  int rows_at, partial_sums_at, bytes;  // A norm borrows the partial sums' place.

  __device__ __forceinline__ int FirstTile() const {
    return blockIdx.x * block_tiles + min(static_cast<int>(blockIdx.x), larger_blocks);
  }
  __device__ __forceinline__ int Tiles() const {
    return block_tiles + (blockIdx.x < larger_blocks);
  }
};

// A partner's further warps only hold registers, so both roles add in the same order.
inline int PartnerWarps(int thread_registers) { return thread_registers > 64 ? 16 : 20; }

inline int UnitK(const QuantizedGemm& op) {
  return kUnitOctetBytes / kCellBytes * kChunkK >> op.is_fp8();
}

// Nothing, if the rows leave no room for the rings. That does not depend on the role.
inline std::optional<StreamingPlan> PlanStreaming(const QuantizedGemm& op, const Device& device,
                                                  bool leads = true) {
  constexpr int kMaxBlockTiles = 32;  // It bounds the partial sums.
  if (op.rows() > kStreamingMaxRows) return {};
  const int64_t tiles = CeilDiv(op.octets(), 2), tile_units = CeilDiv(op.size_k(), UnitK(op));
  const int64_t rows_bytes = op.rows() * (tile_units * UnitK(op) * 2 + kPacketBytes);
  const int under_half = device.shared_bytes_per_sm / 2 - kReservedSharedBytes - kSharedStepBytes;
  const bool overlaps = device.dependent_launch && under_half > kPortableSharedBytes;
  const int bytes = overlaps ? under_half : kPortableSharedBytes;

  StreamingPlan plan;
  plan.is_partner = overlaps && !leads;
  plan.bytes = overlaps && leads ? bytes + 2 * kSharedStepBytes : bytes;
  plan.blocks = std::min(tiles, CeilDiv(tiles, kMaxBlockTiles * device.sm_count) * device.sm_count);
  plan.block_tiles = tiles / plan.blocks, plan.larger_blocks = tiles % plan.blocks;
  const ScaleFormat format = ScaleFormat::Of(op);
  plan.ring.scale_bytes = format.BytesFor(UnitK(op) / kChunkK);
  plan.ring.scale_step = format.is_whole_row() ? 0 : plan.ring.scale_bytes;
  plan.ring.stage_bytes = kUnitValueBytes + 2 * plan.ring.scale_bytes;

  const int most_tiles = CeilDiv(tiles, plan.blocks);
  const int sums_bytes = (most_tiles + kRingWarps) * op.rows() * kOctetRows * sizeof(float2);
  const int64_t room = bytes - rows_bytes - sums_bytes;
  plan.ring.stages = std::min<int64_t>(room / (kRingWarps * plan.ring.stage_bytes), kMaxRingStages);
  if (plan.ring.stages < 2) return {};
  plan.ring.tile_units = Divisor::Of(tile_units);
  plan.warp_units = Divisor::Of(CeilDiv(most_tiles * tile_units, kRingWarps));
  plan.rows_at = kRingWarps * plan.ring.bytes();
  plan.partial_sums_at = plan.rows_at + rows_bytes;
  return plan;
}

}  // namespace infiniops::cuda::gemm::quantized
