// What attention's kernels share: where the operands are, and how partial sums become results.
//
// A row is one query head of one token. The rows of a KV head's group share a pass over K and V.
#pragma once

#include "providers/cpu/attention.h"
#include "providers/cpu/simd/chunk.h"

namespace infiniops::cpu {

// A range of query rows of one sequence, for a range of KV heads.
struct Tile {
  const AttentionSequence* sequence;
  int first_row, rows, first_head, heads;
};

// The keys from `first` up to `end`.
struct KeyRange {
  int first, end;
};

// The online softmax state and the unnormalised output of a tile over some of its keys, stored head
// after head. Each key is weighted by exp(score - row_max).
struct PartialTile {
  std::vector<float> row_max, row_sum;
  std::vector<Chunk> outs;

  PartialTile() = default;
  PartialTile(const Tile& tile, int chunks)
      : row_max(tile.heads * tile.rows, -kInfinity),
        row_sum(row_max.size()),
        outs(row_max.size() * chunks) {}

  void Poison() { std::fill(row_sum.begin(), row_sum.end(), kNan); }
};

// What to subtract from scores before Exp. While a row has seen no key its maximum is -inf, which
// would make the weights NaN, so 0 is used.
inline Floats Shift(Floats row_max) { return Select(row_max == -kInfinity, Floats{}, row_max); }

// The operands and options of one attention call, as the kernels read and write them.
class AttentionCall {
 public:
  const int head_size, chunks, kv_heads, group;
  const DType cache_dtype;
  const Scoring scoring;

  AttentionCall(const AttentionOperator& op, const Tensor& q, const Tensor& k, const Tensor& v)
      : head_size(q.shape[-1]),
        chunks(CeilDiv(head_size, kChunkSize)),
        kv_heads(k.shape[-2]),
        group(q.shape[-2] / kv_heads),
        cache_dtype(k.dtype),
        scoring(op.scoring()),
        dtype_(q.dtype),
        layer_(LayerOf(op.layer, k).Read()),
        out_(SlotArray<char>::Of(op.out, q.rank() == 4)),
        q_(SlotArray<const char>::Of(q, q.rank() == 4)),
        k_(SlotArray<const char>::Of(k, op.layer.present)),
        v_(SlotArray<const char>::Of(v, op.layer.present)),
        lse_(SlotArray<float>::Of(ByToken(op.lse), q.rank() == 4)) {}

  bool IsValid(const AttentionSequence& sequence) const {
    return sequence.kind == SequenceKind::kPadding ||
           (sequence.kind == SequenceKind::kNormal && layer_ != LayerIndex::kBad);
  }

  template <class T>
  const T* KeyOrValue(bool value, int slot, int kv_head) const {
    return reinterpret_cast<const T*>((value ? v_ : k_).At(layer_, slot, kv_head));
  }

  template <class T>
  int64_t HeadOffset(bool value, int kv_head) const {
    return kv_head * (value ? v_ : k_).head_stride / sizeof(T);
  }

  // One head's rows lie too far apart for the CPU's own prefetcher.
  INFINIOPS_INLINE void PrefetchRow(const char* row, DType dtype) const {
    const uintptr_t end = AddressOf(row) + head_size * SizeOf(dtype);
    for (uintptr_t line = AddressOf(row) / kLineBytes * kLineBytes; line < end; line += kLineBytes)
      PrefetchChunk<char>(line);
  }

  int Position(const Tile& tile, int row) const {
    const AttentionSequence& sequence = *tile.sequence;
    return AttentionMask::Position((tile.first_row + row) / group, sequence.queries, sequence.keys);
  }

  // The keys that any of these rows sees.
  KeyRange Visible(const Tile& tile, int row, int rows = 1) const {
    return {scoring.mask.FirstKey(Position(tile, row)),
            scoring.mask.EndKey(Position(tile, row + rows - 1), tile.sequence->keys)};
  }

  float Slope(const Tile& tile, int kv_head, int row) const {
    return scoring.slopes ? scoring.Slope(tile.sequence->index, HeadOf(tile, kv_head, row)) : 0;
  }

  // Loads a query row, scaled so that its product with a stored key is a score.
  void LoadQuery(const Tile& tile, int kv_head, int row, Chunk* query) const {
    const float scale = scoring.scale * scoring.k_scale[kv_head];
    LoadRow(Place(q_, tile, kv_head, row), query);
    for (int i = 0; i < chunks; ++i) query[i] *= Splat(scale);
  }

  // Applies softcap, ALiBi and the mask. The SIMD lanes may hold either keys or rows.
  Floats Adjust(Floats scores, Ints keys, Ints positions, Ints first, Ints end,
                Floats slopes) const {
    if (scoring.softcap != 0) scores = scoring.softcap * Tanh(scores / scoring.softcap);
    return BiasAndMask(scores, keys, positions, first, end, slopes);
  }

  Floats BiasAndMask(Floats scores, Ints keys, Ints positions, Ints first, Ints end,
                     Floats slopes) const {
    if (scoring.slopes) {
      const Words behind = BitCast<Words>(positions) - BitCast<Words>(keys);
      scores -= slopes * Abs(__builtin_convertvector(BitCast<Ints>(behind), Floats));
    }
    return Select(keys < first, Splat(-kInfinity), Select(keys < end, scores, Splat(-kInfinity)));
  }

  // The first key that a tree mask could hide.
  int FirstTreeKey(const Tile& tile) const { return scoring.tree.FirstKey(tile.sequence->keys); }

  // `key` is FirstTreeKey or later.
  bool TreeHides(const Tile& tile, int row, int key) const {
    const int query = (tile.first_row + row) / group;
    return !scoring.tree.Row(tile.sequence->index, query)[key - FirstTreeKey(tile)];
  }

  // Merges the later partials into the first, in order, and stores the results.
  void Finish(const Tile& tile, PartialTile* partials, int count) const {
    PartialTile& whole = partials[0];
    for (int split = 1; split < count; ++split) Merge(whole, partials[split]);
    for (int index = 0; index < tile.heads * tile.rows; ++index) {
      const int kv_head = tile.first_head + index / tile.rows, row = index % tile.rows;
      const float row_sum = whole.row_sum[index];
      const float factor = row_sum == 0 ? 0 : scoring.v_scale[kv_head] / row_sum;
      const float* const sums = FloatsOf(whole.outs.data() + int64_t{index} * chunks);
      DispatchFloat(dtype_, [&](auto element) {
        auto* target = reinterpret_cast<decltype(element)*>(Place(out_, tile, kv_head, row));
        ForEachVector(head_size, [&](int64_t i, int lanes) {
          Store(target + i, row_sum == 0 ? Floats{} : Load(sums + i) * factor, lanes);
        });
      });
      if (!lse_.data) continue;
      *Place(lse_, tile, kv_head, row) =
          row_sum == 0 ? kInfinity : whole.row_max[index] + std::log(row_sum);
    }
  }

 protected:
  // Where a row is in an array that has the axes of `q`.
  template <class T>
  T* Place(const SlotArray<T>& array, const Tile& tile, int kv_head, int row) const {
    const AttentionSequence& sequence = *tile.sequence;
    return array.At(sequence.index, sequence.first_token + (tile.first_row + row) / group,
                    HeadOf(tile, kv_head, row));
  }

  void LoadRow(const char* source, Chunk* target) const {
    DispatchFloat(dtype_, [&](auto element) {
      WidenPlainly(reinterpret_cast<const decltype(element)*>(source), head_size, target);
    });
  }

  const DType dtype_;  // Of `q` and `out`.
  const int layer_;
  const SlotArray<char> out_;
  const SlotArray<const char> q_, k_, v_;
  const SlotArray<float> lse_;

 private:
  int HeadOf(const Tile& tile, int kv_head, int row) const {
    return kv_head * group + (tile.first_row + row) % group;
  }

  void Merge(PartialTile& whole, const PartialTile& part) const {
    for (size_t index = 0; index < whole.row_sum.size(); ++index) {
      const Floats before = {whole.row_max[index], part.row_max[index]};
      whole.row_max[index] = std::max(before[0], before[1]);
      const Floats weights = Exp(before - Shift(Splat(whole.row_max[index])));
      whole.row_sum[index] = whole.row_sum[index] * weights[0] + part.row_sum[index] * weights[1];
      for (size_t i = index * chunks; i < (index + 1) * chunks; ++i) {
        for (int half = 0; half < 2; ++half) {
          Floats& sum = whole.outs[i].halves[half];
          sum = sum * weights[0] + part.outs[i].halves[half] * weights[1];
        }
      }
    }
  }
};

}  // namespace infiniops::cpu
