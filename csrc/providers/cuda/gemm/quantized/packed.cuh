// Where a kernel finds quantised weights and their scales. ops/quantized_gemm.h has the layout.
//
//   record   the scales of one octet for one group, and its zeros if there are any.
//   tile     two octets, which are the 16 rows of a tensor-core operand.
//   piece    two cells of each octet of a tile, which one `ldmatrix` loads.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/ptx/scalar.cuh"

namespace infiniops::cuda::gemm::quantized {

constexpr int kOctetRows = QuantizedGemm::kOctetRows, kChunkK = QuantizedGemm::kChunkK;
constexpr int kCellBytes = QuantizedGemm::kCellBytes, kPieceBytes = 2 * kCellBytes;
constexpr int kCoarseChunks = 1 << QuantizedGemm::kMaxGroupShift;  // Of a group of 128.
constexpr int64_t kMaxK = 1 << 26;  // So that an int can count the bytes of an octet.

// The kernels learn all this at run time, since it matters only once a group.
struct ScaleFormat {
  int group_shift, record_bytes;
  bool is_float32, is_half, has_zeros;

  static ScaleFormat Of(const QuantizedGemm& op) {
    return {op.group_shift(), static_cast<int>(op.scales.shape[-1]) * SizeOf(op.scales.dtype),
            op.scales.dtype == DType::kFloat32, op.scales.dtype == DType::kFloat16, op.has_zeros()};
  }

  INFINIOPS_HOST_DEVICE bool is_whole_row() const {
    return group_shift == QuantizedGemm::kWholeRowShift;
  }
  INFINIOPS_HOST_DEVICE bool is_fine() const { return group_shift < QuantizedGemm::kMaxGroupShift; }

  // The records of an aligned run of chunks, whose number is a power of two.
  int BytesFor(int chunks) const { return std::max(chunks >> group_shift, 1) * record_bytes; }

  __device__ __forceinline__ int OffsetOf(int chunk) const {
    return (chunk >> group_shift) * record_bytes;
  }
};

// Reads the scale and the zero of this lane's row from a record in shared memory.
class ScaleReader {
 public:
  __device__ __forceinline__ ScaleReader(const ScaleFormat& format) : format_(format) {
    const int row = threadIdx.x % kWarpSize / 4;
    offset_ = (format.is_float32 ? row : row / 2) * sizeof(float);
    selectors_ = format.is_float32 ? 0x3210 : row % 2 ? 0x3244 : 0x1044;
  }

  __device__ __forceinline__ float Scale(uint32_t record) const {
    return Widen(ptx::LoadShared(record + offset_));
  }

  __device__ __forceinline__ float ScaleInGlobal(const char* record) const {
    return Widen(WordInGlobal(record));
  }

  // Its two steps, for a kernel that starts several loads before it needs the first.
  __device__ __forceinline__ uint32_t WordInGlobal(const char* record) const {
    return *reinterpret_cast<const uint32_t*>(record + offset_);
  }

  __device__ __forceinline__ float Widen(uint32_t word) const {
    return ptx::WidenHighHalfIf(format_.is_half, ptx::Permute(word, selectors_));
  }

  // Only for a format that has zeros.
  __device__ __forceinline__ float Zero(uint32_t record) const {
    return Scale(record + (format_.record_bytes >> 1));
  }

 private:
  const ScaleFormat& format_;
  uint32_t offset_, selectors_;
};

// One of the two arrays.
struct PackedArray {
  const char* data;
  int64_t layer_stride, octet_stride;  // In bytes.
  int octet_bytes;

  static PackedArray Of(const Tensor& array) {
    const int64_t size = SizeOf(array.dtype);
    return {array.as<const char>(), array.stride(0) * size, array.stride(-3) * size,
            static_cast<int>(array.shape[-2] * array.shape[-1] * size)};
  }

  // A bad layer reads the first, and its results are dropped.
  __device__ __forceinline__ const char* Octet(int layer, int octet) const {
    return data + max(layer, 0) * layer_stride + octet * octet_stride;
  }
};

struct PackedWeights {
  PackedArray values, scales;
  ScaleFormat format;
  LayerIndex layer;
  int octets;
  // With a gate, a tile has an octet of gates and that of their `up` rows. Else it has neighbours.
  int tiles, tile_step, second_octet;

  static PackedWeights Of(const QuantizedGemmFold& fold) {
    const QuantizedGemm& op = fold.gemm;
    const int octets = op.layer.present && op.values.empty() ? 0 : op.octets();
    const int tiles = CeilDiv(op.octets(), 2);
    return {PackedArray::Of(op.values),
            PackedArray::Of(op.scales),
            ScaleFormat::Of(op),
            LayerOf(op.layer, op.values),
            octets,
            tiles,
            fold.gate ? 1 : 2,
            fold.gate ? tiles : 1};
  }

  // It may lie past the last.
  __device__ __forceinline__ int OctetOf(int tile, int half) const {
    return tile * tile_step + half * second_octet;
  }
};

// The address that this lane gives `ldmatrix` for a tile's first piece, from that of the tile.
__device__ __forceinline__ int PieceOffset(int octet_bytes) {
  const int lane = threadIdx.x % kWarpSize;
  return lane / 8 % 2 * octet_bytes + lane / 16 * kCellBytes + lane % 8 * kPacketBytes;
}

inline EarlyReads EarlyReadsOf(const QuantizedGemmFold& fold, const Context& context) {
  const QuantizedGemm& op = fold.gemm;
  return EarlyReads::Of(context, op.values, op.scales, op.layer,
                        fold.norm ? fold.norm->weight : Tensor{},
                        fold.branch_norm ? fold.branch_norm->weight : Tensor{});
}

// Calls back with the element type, and with whether the weights are fp8.
template <class Callback>
Status DispatchFormats(const QuantizedGemm& op, Callback callback) {
  return DispatchHalf(op.a.dtype, [&](auto type) {
    return op.is_fp8() ? callback(type, std::true_type{}) : callback(type, std::false_type{});
  });
}

}  // namespace infiniops::cuda::gemm::quantized
