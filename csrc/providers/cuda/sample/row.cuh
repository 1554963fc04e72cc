// The `Row` of common/sampling.h, for a block. Each chunk's summary belongs to one thread, whose
// warp reads the chunk again only if a floor leaves something of it.
#pragma once

#include "providers/cuda/sample/chunk.cuh"

namespace infiniops::cuda::sampling {

template <class T>
struct Row {
  const T* logits;
  const Summary* summaries;
  int vocabulary, chunks;
  float scale;
  Standing best = 0;

  __device__ __forceinline__ Row(const T* logits, const Summary* summaries, int vocabulary,
                                 float scale)
      : logits(logits),
        summaries(summaries),
        vocabulary(vocabulary),
        chunks(CeilDiv(vocabulary, kChunk)),
        scale(scale) {
    ForOwnChunks([&](int, const Summary& summary) { best = max(best, summary.best); });
    best = BlockHighest(best);
  }

  // Neighbours go to different warps. Past the end, a thread gets a summary below every floor.
  template <class Body>
  __device__ __forceinline__ void ForOwnChunks(Body body) const {
    for (int first = threadIdx.x / kWarpSize; first < chunks; first += kThreads) {
      const int chunk = first + Lane() * kWarps;
      body(chunk, chunk < chunks ? summaries[chunk] : Summary{});
    }
  }

  // The warp reads the chunk of each lane that wants it, and calls `body(tokens, is_own)`.
  template <class Body>
  __device__ __forceinline__ void ReadInTurn(int chunk, bool wanted, Body body) const {
    for (unsigned lanes = __ballot_sync(kFullWarp, wanted); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      body(Chunk(logits, vocabulary, chunk + (lane - Lane()) * kWarps), lane == Lane());
    }
  }

  __device__ __forceinline__ float RawMass() const {
    float mass = 0;
    ForOwnChunks([&](int, const Summary& summary) {
      if (summary.best > 0)
        mass += summary.raw_mass * Weight(ValueOf(summary.best), ValueOf(best), 1);
    });
    return BlockSum(mass);
  }

  __device__ __forceinline__ Standing FloorOfTop(int k) const {
    Standing bound = LowestFloor();
    if (k <= chunks) {  // The k best chunks have k tokens above their floor, so no other is read.
      bound = SelectFloor(k, bound, best, [&](Standing, auto offer) {
        ForOwnChunks([&](int, const Summary& summary) { offer(summary.best); });
      });
    }
    return SelectFloor(k, bound, best, [&](Standing floor, auto offer) {
      const float least = ValueOf(floor);
      ForOwnChunks([&](int chunk, const Summary& summary) {
        ReadInTurn(chunk, summary.best >= floor, [&](const Chunk& tokens, bool) {
#pragma unroll
          for (int i = 0; i < Chunk::kLaneTokens; ++i) {
            if (tokens.logits[i] >= least) offer(tokens.standing(i));
          }
        });
      });
    });
  }

  __device__ __forceinline__ ChunkRace RaceChunks(Standing floor, RandomKey key) const {
    const float largest = ValueOf(best);
    float total = 0;
    Standing winner = 0;
    ForOwnChunks([&](int chunk, const Summary& summary) {
      float mass = 0;
      if (floor != LowestFloor()) {
        ReadInTurn(chunk, summary.best >= floor, [&](Chunk tokens, bool is_own) {
          tokens.DropBelow(floor);
          const float kept = tokens.Mass(largest, scale);
          if (is_own) mass = kept;
        });
      } else if (chunk < chunks) {
        mass = summary.mass * Weight(ValueOf(summary.best), largest, scale);
      }
      total += mass;
      winner = max(winner, Finish(mass, key, chunk));
    });
    return {BlockSum(total), BlockHighest(winner)};
  }

  __device__ __forceinline__ Standing RaceTokens(int chunk, Standing floor, RandomKey key) const {
    const int start = chunk * kChunk;
    Standing finish = 0;
    if (threadIdx.x < min(kChunk, vocabulary - start)) {
      const float logit = static_cast<float>(logits[start + threadIdx.x]);
      if (StandingOf(logit, start + threadIdx.x) >= floor)
        finish = Finish(Weight(logit, ValueOf(best), scale), key, threadIdx.x);
    }
    const int token = start + IndexOf(BlockHighest(finish));
    return StandingOf(static_cast<float>(logits[token]), token);
  }
};

}  // namespace infiniops::cuda::sampling
