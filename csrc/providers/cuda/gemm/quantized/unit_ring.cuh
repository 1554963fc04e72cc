// The ring in shared memory through which one warp of the streaming kernel gets its weights.
//
//   unit   8 cells of each octet of a tile, with their records. packed.cuh has the other terms.
//
// A stage holds a unit: the values of both octets, then their records. What lies past the
// weights arrives as zeros. Bulk copies in the place of `cp.async` measured slower, and so did
// prefetching further units to the L2.
#pragma once

#include "providers/cuda/gemm/quantized/packed.cuh"
#include "providers/cuda/ptx/async_copy.cuh"

namespace infiniops::cuda::gemm::quantized {

constexpr int kUnitOctetBytes = 8 * kCellBytes, kUnitValueBytes = 2 * kUnitOctetBytes;
constexpr int kMaxRingStages = 4;

struct RingShape {
  int stages, stage_bytes;
  Divisor tile_units;
  int scale_bytes, scale_step;  // Of one octet of a unit. A whole row's record is read again.

  INFINIOPS_HOST_DEVICE int bytes() const { return stages * stage_bytes; }
};

// Walks over the units of consecutive tiles, at some offset within one of their octets.
struct UnitCursor {
  const PackedWeights& weights;
  const RingShape& shape;
  int layer, half, offset, tile;

  const char *values, *scales;
  int value_bytes, scale_bytes;  // What is left of the octet.
  int units;                     // And of the tile.

  __device__ __forceinline__ void Locate(int unit) {
    const int octet = weights.OctetOf(tile, half);
    const int value = unit * kUnitOctetBytes + offset, record = unit * shape.scale_step + offset;
    values = weights.values.Octet(layer, octet) + value;
    scales = weights.scales.Octet(layer, octet) + record;
    const bool exists = octet < weights.octets;
    value_bytes = exists ? weights.values.octet_bytes - value : 0;
    scale_bytes = exists ? weights.scales.octet_bytes - record : 0;
    units = shape.tile_units.value - unit;
  }

  __device__ __forceinline__ void Advance() {
    values += kUnitOctetBytes, value_bytes -= kUnitOctetBytes;
    scales += shape.scale_step, scale_bytes -= shape.scale_step;
    if (--units == 0) ++tile, Locate(0);
  }
};

// The first half of the warp loads the first octet, and the second half the second.
template <bool kFine>
class UnitRing {
 public:
  __device__ __forceinline__ UnitRing(const PackedWeights& weights, const RingShape& shape,
                                      uint32_t address, int layer, int tile, int unit, int count)
      : shape_(shape),
        first_(address),
        stage_(address),
        unrequested_(count),
        next_{weights,
              shape,
              layer,
              static_cast<int>(threadIdx.x % kWarpSize / 16),
              static_cast<int>(threadIdx.x % 16 * kPacketBytes),
              tile} {
    next_.Locate(unit);
#pragma unroll 1
    for (int stage = 0; stage < shape.stages; ++stage) Refill();
  }

  // The address of the next unit, once it is there.
  __device__ __forceinline__ uint32_t Wait() const {
    ptx::WaitForCopies<kMaxRingStages - 1>(shape_.stages - 1);
    __syncwarp();
    return stage_;
  }

  // Gives that unit's stage to a later one.
  __device__ __forceinline__ void Refill() {
    constexpr int kLoadBytes = 16 * kPacketBytes;
    __syncwarp();
    if (unrequested_-- > 0) {
      const uint32_t values = stage_ + next_.half * kUnitOctetBytes + next_.offset;
      const uint32_t scales =
          stage_ + kUnitValueBytes + next_.half * shape_.scale_bytes + next_.offset;
#pragma unroll
      for (int at = 0; at < kUnitOctetBytes; at += kLoadBytes) {
        ptx::CopyAsync(values + at, next_.values + at, at < next_.value_bytes);
      }
#pragma unroll
      for (int at = 0; at < (kFine ? 2 : 1) * kLoadBytes; at += kLoadBytes) {
        ptx::CopyAsync(scales + at, next_.scales + at, at < next_.scale_bytes,
                       next_.offset + at < shape_.scale_bytes);
      }
      next_.Advance();
    }
    ptx::CommitCopies();
    if ((stage_ += shape_.stage_bytes) == first_ + shape_.bytes()) stage_ = first_;
  }

 private:
  const RingShape& shape_;
  uint32_t first_, stage_;
  int unrequested_;
  UnitCursor next_;
};

}  // namespace infiniops::cuda::gemm::quantized
