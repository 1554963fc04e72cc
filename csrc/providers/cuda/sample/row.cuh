// The CUDA side of the sampling algorithms in common/sampling.h and common/picking.h.
#pragma once

#include "providers/cuda/sample/chunk.cuh"

namespace infiniops::cuda::sampling {

// One row of logits, as a thread block draws from it. Each chunk's summary belongs to one thread,
// whose warp reads the chunk again only if the cutoff keeps some of its tokens.
template <class T, class Adjustments>
struct LogitsRow {
  const T* logits;
  Adjustments adjustments;
  const ChunkSummary* summaries;
  int vocabulary, chunks;
  float scale;
  SortKey best = 0;

  __device__ __forceinline__ LogitsRow(const T* logits, const ChunkSummary* summaries,
                                       int vocabulary, float scale, const Adjustments& adjustments)
      : logits(logits),
        adjustments(adjustments),
        summaries(summaries),
        vocabulary(vocabulary),
        chunks(CeilDiv(vocabulary, kChunk)),
        scale(scale) {
    ForOwnChunks([&](int, const ChunkSummary& summary) { best = max(best, summary.best); });
    best = BlockHighest(best);
  }

  // Neighbours go to different warps. Past the end, a thread gets a summary below every cutoff.
  template <class Body>
  __device__ __forceinline__ void ForOwnChunks(Body body) const {
    for (int first = threadIdx.x / kWarpSize; first < chunks; first += kThreads) {
      const int chunk = first + Lane() * kWarps;
      body(chunk, chunk < chunks ? summaries[chunk] : ChunkSummary{});
    }
  }

  // The warp reads the chunk of each lane that wants it, and calls `body(tokens, is_own)`.
  template <class Body>
  __device__ __forceinline__ void ReadWantedChunks(int chunk, bool wanted, Body body) const {
    for (unsigned lanes = __ballot_sync(kFullWarp, wanted); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      WarpLogits tokens(logits, vocabulary, chunk + (lane - Lane()) * kWarps);
      adjustments.Apply(tokens.logits, tokens.start);
      body(tokens, lane == Lane());
    }
  }

  __device__ __forceinline__ float LogitAt(int token) const {
    float logit[] = {static_cast<float>(logits[token])};
    adjustments.Apply(logit, token);
    return logit[0];
  }

  __device__ __forceinline__ SortKey SortKeyAt(int token) const {
    return SortKeyOf(LogitAt(token), token);
  }

  template <class Body>
  __device__ __forceinline__ void Once(Body body) const {
    __syncthreads();
    if (threadIdx.x == 0) body();
  }

  // Offers each token at or above the cutoff once, and may offer its ties too.
  template <class Offer>
  __device__ __forceinline__ void OfferKept(SortKey cutoff, Offer offer) const {
    const float least = ValueOf(cutoff);
    ForOwnChunks([&](int chunk, const ChunkSummary& summary) {
      ReadWantedChunks(chunk, summary.best >= cutoff, [&](const WarpLogits& tokens, bool) {
#pragma unroll
        for (int i = 0; i < WarpLogits::kLaneTokens; ++i) {
          if (tokens.logits[i] >= least) offer(tokens.sort_key(i));
        }
      });
    });
  }

  __device__ __forceinline__ float RawMass() const {
    float mass = 0;
    ForOwnChunks([&](int, const ChunkSummary& summary) {
      if (summary.best > 0)
        mass += summary.raw_mass * Weight(ValueOf(summary.best), ValueOf(best), 1);
    });
    return BlockSum(mass);
  }

  __device__ __forceinline__ SortKey TopKCutoff(int k) const {
    SortKey bound = LowestCutoff();
    if (k <= chunks) {  // The k best chunks hold at least k tokens, so no other chunk is read.
      bound = SelectCutoff(k, bound, best, [&](SortKey, auto offer) {
        ForOwnChunks([&](int, const ChunkSummary& summary) { offer(summary.best); });
      });
    }
    return SelectCutoff(k, bound, best,
                        [&](SortKey cutoff, auto offer) { OfferKept(cutoff, offer); });
  }

  // For up to a warp's worth of tokens.
  template <class Body>
  __device__ __forceinline__ void ForEachBest(int k, Body body) const {
    __shared__ SortKey keys[kWarpSize];
    __shared__ int count;
    const SortKey cutoff = TopKCutoff(k);
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    OfferKept(cutoff, [&](SortKey key) {
      if (key >= cutoff) keys[atomicAdd(&count, 1) % kWarpSize] = key;
    });
    __syncthreads();
    if (threadIdx.x >= min(k, count)) return;
    int place = 0;
    for (int other = 0; other < min(k, count); ++other) place += keys[other] > keys[threadIdx.x];
    body(place, keys[threadIdx.x]);
  }

  __device__ __forceinline__ ChunkDraw DrawChunk(SortKey cutoff, RandomKey key) const {
    const float largest = ValueOf(best);
    float total = 0;
    SortKey winner = 0;
    ForOwnChunks([&](int chunk, const ChunkSummary& summary) {
      float mass = 0;
      if (cutoff != LowestCutoff()) {
        ReadWantedChunks(chunk, summary.best >= cutoff, [&](WarpLogits tokens, bool is_own) {
          tokens.DropBelow(cutoff);
          const float kept = tokens.Mass(largest, scale);
          if (is_own) mass = kept;
        });
      } else if (chunk < chunks) {
        mass = summary.mass * Weight(ValueOf(summary.best), largest, scale);
      }
      total += mass;
      winner = max(winner, GumbelScore(mass, key, chunk));
    });
    return {BlockSum(total), BlockHighest(winner)};
  }

  __device__ __forceinline__ SortKey DrawToken(int chunk, SortKey cutoff, RandomKey key) const {
    const int start = chunk * kChunk;
    SortKey score = 0;
    if (threadIdx.x < min(kChunk, vocabulary - start)) {
      const float logit = LogitAt(start + threadIdx.x);
      if (SortKeyOf(logit, start + threadIdx.x) >= cutoff)
        score = GumbelScore(Weight(logit, ValueOf(best), scale), key, threadIdx.x);
    }
    return SortKeyAt(start + IndexOf(BlockHighest(score)));
  }
};

}  // namespace infiniops::cuda::sampling
