// The activations of a quantized_gemm, as its kernels read them.
#pragma once

#include "providers/cpu/parallel.h"
#include "providers/cpu/quantized_gemm/formats.h"
#include "providers/cpu/scratch.h"

namespace infiniops::cpu {

// One chunk of a row of activations, in the order of the steps.
struct StepChunk {
  Floats vectors[QuantizedGemm::kChunkK / kLanes];

  INFINIOPS_INLINE Floats Broadcast(int step) const {
    return LoadRepeated<kQuadLanes>(FloatsOf(vectors) + step * kQuadLanes);
  }
};

// A float32 copy of `a`, in tiles of nearly one size. A tile is [chunks, rows of the tile].
class TiledActivations {
 public:
  // A row takes four vectors of sums, which may fill three quarters of the registers.
  static constexpr int kMaxTileRows = kRegisters * 3 / 4 / kQuadLanes;

  explicit TiledActivations(const QuantizedGemm& op)
      : a_(op.a),
        rows_(op.rows()),
        chunks_(op.chunks()),
        tiles_(CeilDiv(rows_, kMaxTileRows)),
        packed_(rows_ * chunks_) {}

  int64_t tiles() const { return tiles_; }
  int64_t FirstRow(int64_t tile) const { return rows_ * tile / tiles_; }
  const StepChunk* From(int64_t first_row) const { return &packed_[first_row * chunks_]; }

  Status Pack(const Context& context) const {
    return DispatchFloat(a_.dtype, [&](auto element) {
      const auto sources = a_.rows<const decltype(element)>();
      return ForEach(context, tiles_, kMaxTileRows * a_.shape[-1], [&](int64_t tile) {
        const int64_t first = FirstRow(tile), rows = FirstRow(tile + 1) - first;
        for (int row = 0; row < rows; ++row)
          PackRow(sources[first + row], &packed_[first * chunks_ + row], rows);
      });
    });
  }

 private:
  static constexpr int SecondVector(int lane) { return StepOrder(kLanes + lane); }

  template <class T>
  void PackRow(const T* source, StepChunk* target, int64_t stride) const {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk, target += stride) {
      for (size_t v = 0; v < std::size(target->vectors); v += 2, source += 2 * kLanes) {
        const Floats first = Load(source), second = Load(source + kLanes);
        target->vectors[v] = Shuffle<StepOrder>(first, second);
        target->vectors[v + 1] = Shuffle<SecondVector>(first, second);
      }
    }
  }

  const Tensor& a_;
  const int64_t rows_, chunks_, tiles_;
  const Scratch<StepChunk> packed_;
};

}  // namespace infiniops::cpu
