// What all the kernels of a backward call are given.
#pragma once

#include "providers/cuda/attention/backward/plan.cuh"
#include "providers/cuda/attention/backward/row_sums.cuh"

namespace infiniops::cuda::attention::backward {

template <class T>
struct Call {
  Plan plan;
  SlotArray<const T> q, k, v, dout;
  Gradient<T> dq, dk, dv;
  // [head][row]: the LSE in base 2, and sum(dout * out) - dlse.
  float *lses, *deltas;

  // For deterministic calls.
  __device__ __forceinline__ Turn TurnOf(const Step& step, int half = 0) const {
    return dq.sums.TurnAt(step.head, step.first_row, step.turn, half);
  }

  // Two splits need no turns, since a + b is b + a.
  __device__ __forceinline__ Turn TurnOf(const KeyTile& tile, int half = 0) const {
    if (abs(tile.stride) <= 2) return {};
    return dk.sums.TurnAt(tile.kv_head, tile.FirstKeyRow(), tile.turn, half);
  }

  // Ends a key tile for a warp, which has these chunks of the 16 keys from `key` on.
  template <int kBlocks>
  __device__ __forceinline__ void WriteKeys(const KeyTile& tile, const float (&dks)[kBlocks][4],
                                            const float (&dvs)[kBlocks][4], int first_chunk,
                                            int key) const {
    const int head = tile.kv_head, row = tile.FirstKeyRow() + key, count = tile.keys - key;
    if (tile.IsSplit()) {
      dv.sums.Add(dvs, head, first_chunk, row, count);
      dk.sums.Add(dks, head, first_chunk, row, count);
    } else {
      dv.Store(dvs, head, first_chunk, row, count);
      dk.Store(dks, head, first_chunk, row, count);
    }
  }
};

// The tiles of a kernel that takes the items.
struct TileSizes {
  int keys, rows;
};

// The two such kernels. Each launch has one block for each SM.
TileSizes HopperTiles(int head_size);
TileSizes TiledTiles(int head_size, const Device& device);
template <class T>
Status LaunchHopper(const Call<T>& call, const Context& context);
template <class T>
Status LaunchTiled(const Call<T>& call, const Context& context);

}  // namespace infiniops::cuda::attention::backward
