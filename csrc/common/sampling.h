// The sampling algorithm that the CPU and CUDA kernels of `sample` have in common. It draws the
// same token as infiniops_jax/ops/_draw.py.
//
// A token's weight is exp((logit - largest) / temperature), and the mass of a set of tokens is the
// sum of their weights. A draw is Gumbel-max sampling in two stages: pick a chunk of 256 tokens by
// its mass, then a token within it. So 128,256 tokens need only 757 random numbers.
#pragma once

#include <cfloat>

#include "common/float_order.h"
#include "common/random.h"
#include "ops/sample.h"

namespace infiniops {

// Orders a row's tokens with no ties: a larger logit sorts higher, and then a lower index. Top-k
// and top-p keep the tokens whose sort key is at or above a cutoff.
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

// The cutoff that keeps every token.
INFINIOPS_HOST_DEVICE SortKey LowestCutoff() { return SortKeyOf(-INFINITY, UINT32_MAX); }

// Gumbel-max in its exponential form: the candidate with the largest mass / Exp(1) is drawn. A
// candidate with no mass scores below every other.
INFINIOPS_HOST_DEVICE SortKey GumbelScore(float mass, RandomKey key, uint32_t index) {
  return mass > 0 ? SortKeyOf(mass / key.FoldIn(index).Exponential(), index) : 0;
}

// The result of the first stage: the chunk that was drawn.
struct ChunkDraw {
  float mass;  // Of all the chunks.
  SortKey winner;
};

// The sampling options of one row.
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

// The operands of `sample` that have one entry for each row.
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

// A token that was drawn, and its log-probability.
struct SampledToken {
  uint32_t token;
  float logprob;
};

// For a `LogitsRow` whose logits are used as they are stored.
struct NoAdjustments {
  template <int kCount>
  INFINIOPS_HOST_DEVICE void Apply(float (&)[kCount], uint32_t) const {}
};

template <class LogitsRow>
INFINIOPS_HOST_DEVICE SortKey CutoffOfTopK(LogitsRow& row, const SampleOptions& options) {
  const bool has_top_k = options.top_k > 0 && options.top_k < row.vocabulary;
  return has_top_k ? row.TopKCutoff(options.top_k) : LowestCutoff();
}

// Draws from the tokens that `cutoff` and then top-p keep. Each provider has a `LogitsRow`, with:
//   vocabulary, best               its length, and its highest sort key.
//   RawMass()                      its mass at temperature 1.
//   TopKCutoff(k)                  the cutoff that keeps exactly k tokens.
//   DrawChunk(cutoff, key)         draws a chunk by the mass of its kept tokens.
//   DrawToken(chunk, cutoff, key)  draws a kept token of that chunk, and returns its sort key.
template <class LogitsRow>
INFINIOPS_HOST_DEVICE SortKey DrawKept(LogitsRow& row, const SampleOptions& options,
                                       SortKey cutoff) {
  SortKey token = row.best;
  float limit = 0;
  // Top-p by rejection sampling. A drawn token is accepted if the mass of the tokens above it is
  // below the limit. Otherwise every token that top-p keeps is above it, so the next round draws
  // from those alone. On average this takes at most 1 - ln(top_p) rounds.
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
  const SortKey token =
      options.greedy() ? row.best : DrawKept(row, options, CutoffOfTopK(row, options));
  return {IndexOf(token), ValueOf(token) - largest - log_mass};
}

}  // namespace infiniops
