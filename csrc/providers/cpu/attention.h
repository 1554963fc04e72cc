// Attention for a tile of one sequence's queries and one KV head, with an online softmax. The
// tile's tokens and the heads of the group share one pass over K and V.
#pragma once

#include <vector>

#include "ops/attention.h"
#include "providers/cpu/parallel.h"
#include "providers/cpu/simd/dots.h"

namespace infiniops::cpu {

// One sequence, as both attention operators describe it.
struct AttentionSequence {
  SequenceKind kind;
  int index, queries, keys;
  SequenceSlots slots;
  int first_token;  // In `q` and `out`, if they have no batch axis.
};

// `T` is the type of K and V.
template <class T>
class Attention {
 public:
  // `q` is [(batch,) tokens, heads, head_size].
  Attention(const AttentionOperator& op, const Tensor& q, const Tensor& k, const Tensor& v)
      : dtype_(q.dtype),
        out_(SlotArray<char>::Of(op.out, q.rank() == 4)),
        q_(SlotArray<const char>::Of(q, q.rank() == 4)),
        lse_(SlotArray<float>::Of(op.lse_by_token(), q.rank() == 4)),
        k_(SlotArray<const T>::Of(k, op.layer.present)),
        v_(SlotArray<const T>::Of(v, op.layer.present)),
        layer_(LayerOf(op.layer, k).Read()),
        head_size_(q.shape[-1]),
        width_(RoundUp(head_size_, kLanes)),
        kv_heads_(k.shape[-2]),
        group_(q.shape[-2] / kv_heads_),
        scoring_(op.scoring()) {}

  Status Run(const std::vector<AttentionSequence>& sequences, const Context& context) const {
    std::vector<std::pair<const AttentionSequence*, int>> tiles;
    int64_t longest = 1;
    for (const AttentionSequence& sequence : sequences) {
      longest = std::max<int64_t>(longest, sequence.keys);
      for (int query = 0; query < sequence.queries; query += kTileTokens)
        tiles.emplace_back(&sequence, query);
    }
    return ForEach(context, tiles.size() * kv_heads_, 2 * longest * group_ * head_size_,
                   [&](int64_t task) {
                     const auto& [sequence, first_query] = tiles[task / kv_heads_];
                     RunTile(*sequence, first_query, task % kv_heads_);
                   });
  }

 private:
  static constexpr int kTileTokens = 16, kBlockKeys = 64;

  // The scores of one row. The margin lets whole vectors start at any key.
  using BlockScores = float[kBlockKeys + kLanes];

  void RunTile(const AttentionSequence& sequence, int first_query, int kv_head) const {
    const int tokens = std::min(kTileTokens, sequence.queries - first_query);
    const int64_t rows = int64_t{tokens} * group_;
    const auto head_of = [&](int64_t row) { return kv_head * group_ + row % group_; };
    const auto place = [&](const auto& array, int64_t row) {
      return array.At(sequence.index, sequence.first_token + first_query + row / group_,
                      head_of(row));
    };
    const auto position_of = [&](int64_t row) {
      return AttentionMask::Position(first_query + row / group_, sequence.queries, sequence.keys);
    };
    const AttentionMask& mask = scoring_.mask;
    bool poisoned = sequence.kind == SequenceKind::kBad ||
                    (sequence.kind == SequenceKind::kNormal && layer_ == LayerIndex::kBad);

    std::vector<float> queries(rows * width_), outs(rows * width_), values(kBlockKeys * width_);
    std::vector<Softmax> softmaxes(rows);
    DispatchFloat(dtype_, [&](auto element) {
      for (int64_t row = 0; row < rows; ++row) {
        Convert(reinterpret_cast<const decltype(element)*>(place(q_, row)), head_size_,
                &queries[row * width_]);
      }
    });

    const float scale = scoring_.scale * scoring_.k_scale[kv_head];
    const int end_key = mask.EndKey(position_of(rows - 1), sequence.keys);
    for (int key = mask.FirstKey(position_of(0)); key < end_key && !poisoned; key += kBlockKeys) {
      const int count = std::min(kBlockKeys, end_key - key);
      const T* keys[kBlockKeys];
      poisoned = !FindBlock(sequence.slots, key, count, kv_head, keys, values.data());
      for (int64_t row = 0; row < rows && !poisoned; row += kMaxDotRows) {
        const int64_t together = std::min<int64_t>(kMaxDotRows, rows - row);
        BlockScores scores[kMaxDotRows];
        Score(&queries[row * width_], together, keys, count, scale, scores);
        for (int r = 0; r < together; ++r) {
          const int position = position_of(row + r);
          const int skipped = std::max(0, mask.FirstKey(position) - key);
          const int visible = std::min(count, mask.EndKey(position, sequence.keys) - key) - skipped;
          if (visible <= 0) continue;
          float* const seen = scores[r] + skipped;
          CapAndBias(seen, visible, position - key - skipped,
                     scoring_.Slope(sequence.index, head_of(row + r)));
          const float carried = softmaxes[row + r].Weigh(seen, visible);
          Accumulate(seen, &values[skipped * width_], visible, carried, &outs[(row + r) * width_]);
        }
      }
    }

    for (int64_t row = 0; row < rows; ++row) {
      const auto [largest, total] = softmaxes[row];
      const float factor = poisoned ? kNan : total == 0 ? 0 : scoring_.v_scale[kv_head] / total;
      DispatchFloat(dtype_, [&](auto element) {
        auto* target = reinterpret_cast<decltype(element)*>(place(out_, row));
        ForEachVector(head_size_, [&](int64_t i, int count) {
          Store(target + i, Load(&outs[row * width_ + i]) * factor, count);
        });
      });
      if (lse_.data)
        *place(lse_, row) = poisoned ? kNan : total == 0 ? kInfinity : largest + std::log(total);
    }
  }

  // The first score's key is `behind` places before the query.
  void CapAndBias(float* scores, int count, int behind, float slope) const {
    if (const float cap = scoring_.softcap; cap != 0) {
      ForEachVector(count, [&](int64_t i, int lanes) {
        Store(scores + i, cap * Tanh(Load(scores + i, lanes) / cap), lanes);
      });
    }
    if (!scoring_.slopes) return;
    for (int i = 0; i < count; ++i) scores[i] -= slope * std::abs(static_cast<float>(behind - i));
  }

  struct Softmax {
    float largest = -kInfinity, total = 0;

    // Turns scores into weights. Returns what the earlier weights must be multiplied by.
    float Weigh(float* scores, int count) {
      const float before = largest;
      for (int i = 0; i < count; ++i) largest = std::max(largest, scores[i]);
      const float shift = largest == -kInfinity ? 0 : largest;
      std::fill(scores + count, scores + RoundUp(count, kLanes), -kInfinity);
      Floats sum = {};
      for (int i = 0; i < count; i += kLanes) {
        const Floats weights = Exp(Load(scores + i) - shift);
        Store(scores + i, weights);
        sum += weights;
      }
      const float carried = Exp(Splat(before - shift))[0];
      total = total * carried + Sum(sum);
      return carried;
    }
  };

  // Points at a block's keys and widens its values. False if a page is out of range.
  bool FindBlock(const SequenceSlots& slots, int first_key, int count, int kv_head, const T** keys,
                 float* values) const {
    for (int i = 0; i < count; ++i) {
      const int slot = slots.Find(first_key + i);
      if (slot == SequenceSlots::kBad) return false;
      keys[i] = k_.At(layer_, slot, kv_head);
      Convert(v_.At(layer_, slot, kv_head), head_size_, values + i * width_);
    }
    return true;
  }

  void Score(const float* queries, int64_t rows, const T* const* keys, int count, float scale,
             BlockScores* scores) const {
    for (int key = 0; key < count; key += kDotColumns) {
      const T* right[kDotColumns];  // Past the end, the last key again.
      for (int c = 0; c < kDotColumns; ++c) right[c] = keys[std::min(key + c, count - 1)];
      float sums[kMaxDotRows][kDotColumns];
      Dots(rows, queries, width_, right, head_size_, sums);
      for (int r = 0; r < rows; ++r) {
        for (int c = 0; c < kDotColumns; ++c) scores[r][key + c] = sums[r][c] * scale;
      }
    }
  }

  // out = out * carried + weights @ values.
  void Accumulate(const float* weights, const float* values, int count, float carried,
                  float* out) const {
    constexpr int kTogether = 8;  // Enough independent sums to hide a multiply-add's latency.
    int channel = 0;
    for (; channel + kTogether * kLanes <= width_; channel += kTogether * kLanes) {
      AccumulateVectors<kTogether>(weights, values + channel, count, carried, out + channel);
    }
    for (; channel < width_; channel += kLanes) {
      AccumulateVectors<1>(weights, values + channel, count, carried, out + channel);
    }
  }

  template <int kVectors>
  void AccumulateVectors(const float* weights, const float* values, int count, float carried,
                         float* out) const {
    Floats sums[kVectors];
    for (int v = 0; v < kVectors; ++v) sums[v] = Load(out + v * kLanes) * carried;
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < kVectors; ++v)
        sums[v] += weights[key] * Load(values + key * width_ + v * kLanes);
    }
    for (int v = 0; v < kVectors; ++v) Store(out + v * kLanes, sums[v]);
  }

  const DType dtype_;  // Of `q` and `out`.
  const SlotArray<char> out_;
  const SlotArray<const char> q_;
  const SlotArray<float> lse_;
  const SlotArray<const T> k_, v_;
  const int layer_, head_size_, width_, kv_heads_, group_;
  const Scoring scoring_;
};

inline Status Attend(const AttentionOperator& op, const Tensor& q, const Tensor& k, const Tensor& v,
                     const std::vector<AttentionSequence>& sequences, const Context& context) {
  return DispatchCache(k.dtype, [&](auto element) {
    return Attention<decltype(element)>(op, q, k, v).Run(sequences, context);
  });
}

}  // namespace infiniops::cpu
