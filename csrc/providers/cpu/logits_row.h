// The CPU side of the sampling algorithms in common/sampling.h and common/picking.h.
#pragma once

#include <vector>

#include "common/sampling.h"
#include "providers/cpu/simd/elements.h"

namespace infiniops::cpu::sampling {

constexpr int kChunk = Sample::kChunk;

inline SortKey KthHighest(std::vector<SortKey>& sort_keys, int k) {
  std::nth_element(sort_keys.begin(), sort_keys.begin() + k - 1, sort_keys.end(), std::greater());
  return sort_keys[k - 1];
}

// A chunk's logits and their ranks, with -inf past the end of the row.
struct LogitChunk {
  float logits[kChunk];
  int32_t ranks[kChunk];
  uint32_t start;

  template <class T, class Adjustments>
  LogitChunk(const T* row, int vocabulary, int chunk, const Adjustments& adjustments)
      : start(chunk * kChunk) {
    const int size = std::min<int>(kChunk, vocabulary - start);
    Convert(row + start, size, logits);
    std::fill(logits + size, logits + kChunk, -kInfinity);
    adjustments.Apply(logits, start);
    for (int i = 0; i < kChunk; ++i) ranks[i] = ArgmaxRank(logits[i]);
  }

  SortKey sort_key(int i) const { return SortKeyOfRank(ranks[i], start + i); }

  SortKey Best() const {
    int32_t top = INT32_MIN;
    for (int32_t rank : ranks) top = std::max(top, rank);
    return sort_key(std::find(ranks, ranks + kChunk, top) - ranks);
  }

  void DropBelow(SortKey cutoff) {
    const int32_t rank = RankOf(cutoff);
    const uint32_t last_tie = IndexOf(cutoff);
    for (uint32_t i = 0; i < kChunk; ++i) {
      const bool kept = (ranks[i] > rank) | ((ranks[i] == rank) & (start + i <= last_tie));
      logits[i] = kept ? logits[i] : -kInfinity;
    }
  }

  Floats Weights(int i, float largest, float scale) const {
    return Exp((Load(logits + i) - largest) * scale);
  }

  float Mass(float largest, float scale) const {
    Floats sums = {};
    for (int i = 0; i < kChunk; i += kLanes) sums += Weights(i, largest, scale);
    return Sum(sums);
  }
};

// One row of logits, with the members that those algorithms ask for.
template <class T, class Adjustments>
struct LogitsRow {
  const T* logits;
  Adjustments adjustments;
  int vocabulary, chunks;
  float scale;
  std::vector<SortKey> bests;  // Of each chunk. A chunk below the cutoff is never read.
  SortKey best;

  LogitsRow(const T* logits, int vocabulary, float scale, const Adjustments& adjustments)
      : logits(logits),
        adjustments(adjustments),
        vocabulary(vocabulary),
        chunks(CeilDiv(vocabulary, kChunk)),
        scale(scale) {
    for (int chunk = 0; chunk < chunks; ++chunk) bests.push_back(Read(chunk).Best());
    best = *std::max_element(bests.begin(), bests.end());
  }

  LogitChunk Read(int chunk) const { return {logits, vocabulary, chunk, adjustments}; }

  SortKey SortKeyAt(int token) const { return Read(token / kChunk).sort_key(token % kChunk); }

  template <class Body>
  void Once(Body body) const {
    body();
  }

  float RawMass() const {
    double mass = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) mass += Read(chunk).Mass(ValueOf(best), 1);
    return mass;
  }

  // The k best tokens are among these.
  std::vector<SortKey> Candidates(int k) const {
    std::vector<SortKey> candidates = bests;
    const SortKey bound = k <= chunks ? KthHighest(candidates, k) : LowestCutoff();
    candidates.clear();
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (bests[chunk] < bound) continue;
      const LogitChunk tokens = Read(chunk);
      for (int i = 0; i < kChunk; ++i) {
        if (tokens.sort_key(i) >= bound) candidates.push_back(tokens.sort_key(i));
      }
    }
    return candidates;
  }

  SortKey TopKCutoff(int k) const {
    std::vector<SortKey> candidates = Candidates(k);
    return KthHighest(candidates, k);
  }

  template <class Body>
  void ForEachBest(int k, Body body) const {
    std::vector<SortKey> keys = Candidates(k);
    std::partial_sort(keys.begin(), keys.begin() + k, keys.end(), std::greater());
    for (int place = 0; place < k; ++place) body(place, keys[place]);
  }

  ChunkDraw DrawChunk(SortKey cutoff, RandomKey key) const {
    double total = 0;
    SortKey winner = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (bests[chunk] < cutoff) continue;
      LogitChunk tokens = Read(chunk);
      tokens.DropBelow(cutoff);
      const float mass = tokens.Mass(ValueOf(best), scale);
      total += mass;
      winner = std::max(winner, GumbelScore(mass, key, chunk));
    }
    return {static_cast<float>(total), winner};
  }

  SortKey DrawToken(int chunk, SortKey cutoff, RandomKey key) const {
    LogitChunk tokens = Read(chunk);
    tokens.DropBelow(cutoff);
    SortKey winner = 0;
    for (int i = 0; i < kChunk; i += kLanes) {
      const Floats weights = tokens.Weights(i, ValueOf(best), scale);
      for (int lane = 0; lane < kLanes; ++lane) {
        winner = std::max(winner, GumbelScore(weights[lane], key, i + lane));
      }
    }
    return tokens.sort_key(IndexOf(winner));
  }
};

}  // namespace infiniops::cpu::sampling
