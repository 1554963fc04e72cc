// What the kernels of `sample` share. They make the draw of infiniops_jax/ops/_draw.py.
//
// A token's weight is exp((logit - largest) / temperature), and a set's mass is the sum of its
// weights. A draw is two races, each won by the largest mass over an exponential variate: one among
// the chunks, and one among the tokens of the chunk that won. So few random numbers are needed.
#pragma once

#include <cfloat>

#include "common/float_order.h"
#include "common/random.h"
#include "ops/sample.h"

namespace infiniops {

// Orders a row's tokens, with no ties: higher for a larger value, then for a lower index. The
// tokens that a filter keeps are those from some standing up, which is called its floor.
using SortKey = uint64_t;

INFINIOPS_HOST_DEVICE SortKey SortKeyOfRank(int32_t rank, uint32_t index) {
  return SortKey{static_cast<uint32_t>(rank) ^ 0x80000000} << 32 | ~index;
}

INFINIOPS_HOST_DEVICE SortKey SortKeyOf(float value, uint32_t index) {
  return SortKeyOfRank(ArgmaxRank(value), index);
}

INFINIOPS_HOST_DEVICE uint32_t IndexOf(SortKey sort_key) {
  return ~static_cast<uint32_t>(sort_key);
}

INFINIOPS_HOST_DEVICE int32_t RankOf(SortKey sort_key) { return sort_key >> 32 ^ 0x80000000; }

INFINIOPS_HOST_DEVICE float ValueOf(SortKey sort_key) { return ValueOfRank(RankOf(sort_key)); }

// The floor that keeps every token.
INFINIOPS_HOST_DEVICE SortKey LowestCutoff() { return SortKeyOf(-INFINITY, UINT32_MAX); }

// How an entrant does in a race: the highest wins. One with no mass loses to any other.
INFINIOPS_HOST_DEVICE SortKey GumbelScore(float mass, RandomKey key, uint32_t index) {
  return mass > 0 ? SortKeyOf(mass / key.FoldIn(index).Exponential(), index) : 0;
}

struct ChunkDraw {
  float mass;  // Of all the chunks.
  SortKey winner;
};

// One row's options.
struct SampleOptions {
  RandomKey key;
  float temperature;
  int32_t top_k;
  float top_p;

  INFINIOPS_HOST_DEVICE bool valid() const {
    return temperature >= 0 && top_k >= 0 && top_p > 0 && top_p <= 1;
  }

  // Subnormal numbers count as 0, as they do on XLA's CPU threads.
  INFINIOPS_HOST_DEVICE bool greedy() const {
    return !valid() || temperature < FLT_MIN || top_k == 1 || top_p < FLT_MIN;
  }

  // 1 / temperature, but never 0, which would turn a logit of -inf into NaN.
  static INFINIOPS_HOST_DEVICE float Scale(float temperature) {
    return 1 / fminf(temperature, 0x1p120f);
  }
};

// The operands that have one entry a row.
struct SampleRows {
  Rows<char> token_ids;
  bool is_int64;
  Rows<float> logprobs;
  Rows<const uint32_t> key;
  Rows<const float> temperature;
  Rows<const int32_t> top_k;
  Rows<const float> top_p;

  static SampleRows Of(const Sample& op) {
    const Shape& rows = op.token_ids.shape;
    return {op.token_ids.rows<char>(0),
            op.token_ids.dtype == DType::kInt64,
            op.logprobs.rows<float>(0),
            op.key.rows<const uint32_t>(),
            op.temperature.BroadcastTo(rows).rows<const float>(0),
            op.top_k.BroadcastTo(rows).rows<const int32_t>(0),
            op.top_p.BroadcastTo(rows).rows<const float>(0)};
  }

  INFINIOPS_HOST_DEVICE SampleOptions Options(int64_t row) const {
    const uint32_t* words = key[row];
    return {{words[0], words[1]}, *temperature[row], *top_k[row], *top_p[row]};
  }

  INFINIOPS_HOST_DEVICE void Store(int64_t row, uint32_t token, float logprob) const {
    if (is_int64) {
      *reinterpret_cast<int64_t*>(token_ids[row]) = token;
    } else {
      *reinterpret_cast<int32_t*>(token_ids[row]) = token;
    }
    *logprobs[row] = logprob;
  }
};

struct SampledToken {
  uint32_t token;
  float logprob;
};

// A `LogitsRow` has:
//   vocabulary, best               its length, and its highest standing.
//   RawMass()                      its mass at temperature 1.
//   TopKCutoff(k)                  the floor that keeps exactly k tokens.
//   DrawChunk(floor, key)         among the chunks, each with the mass of its kept tokens.
//   DrawToken(chunk, floor, key)  the standing of the kept token that wins in that chunk.
template <class LogitsRow>
INFINIOPS_HOST_DEVICE SortKey DrawKept(LogitsRow& row, const SampleOptions& options) {
  const bool has_top_k = options.top_k > 0 && options.top_k < row.vocabulary;
  SortKey cutoff = has_top_k ? row.TopKCutoff(options.top_k) : LowestCutoff(), token = row.best;
  float limit = 0;
  // Top-p keeps a token if the mass above it is below the limit. If it is not, all that top-p keeps
  // is above that token, so the next round draws from there. 1 - ln(top_p) rounds do on average.
  for (uint32_t round = 0;; ++round) {
    const ChunkDraw draw = row.DrawChunk(cutoff, options.key.FoldIn(2 * round));
    if (round == 0) limit = options.top_p * draw.mass;
    if (draw.mass < limit || draw.winner == 0) return token;
    token = row.DrawToken(IndexOf(draw.winner), cutoff, options.key.FoldIn(2 * round + 1));
    if (options.top_p == 1 || token >= row.best) return token;
    cutoff = token + 1;
  }
}

template <class LogitsRow>
INFINIOPS_HOST_DEVICE SampledToken Draw(LogitsRow& row, const SampleOptions& options) {
  const float largest = ValueOf(row.best);
  if (!(fabsf(largest) <= FLT_MAX) || !options.valid()) return {IndexOf(row.best), NAN};
  const float log_mass = logf(row.RawMass());
  const SortKey token = options.greedy() ? row.best : DrawKept(row, options);
  return {IndexOf(token), ValueOf(token) - largest - log_mass};
}

}  // namespace infiniops
