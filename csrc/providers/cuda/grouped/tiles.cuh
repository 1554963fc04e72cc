// The table that tells a grouped product which rows go with which matrix.
//
//   group      consecutive rows that are multiplied by the same matrix, such as an expert's.
//   tile       the rows of a group that a block takes at a time. A group's are about equally high.
//   capacity   the most rows of a tile. The host chooses it from the shapes.
//   band       some consecutive tiles of a group.
//   job        a tile, and some of the columns.
//
// One block writes the table, so the host never learns the groups' sizes, and an empty group costs
// nothing. Jobs are numbered band by band, and down each column of a band. So the jobs that read
// the same weights run together, and those come from memory once.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/grouped/workspace.h"
#include "providers/cuda/ptx/l2_load.cuh"

namespace infiniops::cuda::grouped {

constexpr int kHeightStep = TableBytes::kLeastCapacity;
constexpr int kBandTiles = 8;

// The inclusive scan of a value of each thread, for all threads of a block. `combine` leaves a
// value as it is if the other is 0. `carry` goes before the first value, and ends as the last
// result.
template <class Int, class Combine>
__device__ __forceinline__ Int BlockScan(Int value, Int& carry, Combine combine) {
  __shared__ Int totals[kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = WarpIndex(), warps = blockDim.x / kWarpSize;
  const auto scan_warp = [&](Int own) {
#pragma unroll
    for (int gap = 1; gap < kWarpSize; gap *= 2) {
      const Int below = __shfl_up_sync(kFullWarp, own, gap);
      if (lane >= gap) own = combine(below, own);
    }
    return own;
  };
  value = scan_warp(value);
  __syncthreads();  // The last scan's totals have been read.
  if (lane == kWarpSize - 1) totals[warp] = value;
  __syncthreads();
  const Int through = combine(carry, scan_warp(lane < warps ? totals[lane] : 0));
  const Int before = __shfl_sync(kFullWarp, through, max(warp - 1, 0));
  value = combine(warp ? before : carry, value);
  carry = __shfl_sync(kFullWarp, through, kWarpSize - 1);
  return value;
}

struct Job {
  int group, first_row, rows;
  int column;         // Which of the equal parts of the columns it has.
  bool shares_group;  // Whether another tile has the same weights.
};

struct TileTable {
  // A tile's entry describes its band.
  struct alignas(TableBytes::kEntry) Entry {
    int group, first_row, end_row;
    uint16_t height;
    uint8_t tiles, place;
  };

  int32_t* count;
  Entry* entries;
  int capacity, most_tiles;

  static TileTable In(void* workspace, int64_t rows, int64_t groups, int capacity) {
    return {static_cast<int32_t*>(workspace), static_cast<Entry*>(workspace) + 1, capacity,
            static_cast<int>(TableBytes::MostTiles(rows, groups, capacity))};
  }

  // For all threads of one block. Each calls `rows_of(group)` equally often, so also for groups
  // past the last, and shows `visit` each real group's first row.
  template <class RowsOf, class Visit>
  __device__ __forceinline__ void Write(int groups, RowsOf rows_of, Visit visit) const {
    uint64_t totals = 0;  // Tiles in the high half, and rows in the low.
#pragma unroll 1
    for (int first = 0; first < groups; first += blockDim.x) {
      const int group = first + threadIdx.x, rows = rows_of(group), tiles = CeilDiv(rows, capacity);
      const uint64_t own = static_cast<uint64_t>(tiles) << 32 | rows;
      const uint64_t before = BlockScan(own, totals, [](auto a, auto b) { return a + b; }) - own;
      if (group < groups) visit(group, static_cast<int>(before));
      if (rows > 0) WriteGroup(entries + (before >> 32), group, before, rows, tiles);
    }
    if (threadIdx.x == 0) *count = totals >> 32;
  }

  __device__ __forceinline__ int Tiles() const { return ptx::LoadFromL2(count); }

  // The entry for the job that has this number, where each tile has `columns` jobs. Past the last
  // tile it is junk, so that the load need not wait for the count.
  __device__ __forceinline__ uint4 Fetch(unsigned index, const Divisor& columns) const {
    const int tile = min(columns.Quotient(index), most_tiles - 1);
    return ptx::LoadFromL2(reinterpret_cast<const uint4*>(entries + tile));
  }

  static __device__ __forceinline__ Job JobOf(uint4 entry, int index, const Divisor& columns) {
    const Entry band = BitCast<Entry>(entry);
    const unsigned within = index - (columns.Quotient(index) - band.place) * columns.value;
    const int first_row = band.first_row + within % band.tiles * band.height;
    return {band.group, first_row, min(int{band.height}, band.end_row - first_row),
            static_cast<int>(within / band.tiles), band.tiles > 1};
  }

  // For a grid with a block for each job that there can be. A block that has none may end.
  __device__ __forceinline__ bool JobOfBlock(const Divisor& columns, Job& job) const {
    const uint4 entry = Fetch(blockIdx.x, columns);
    const bool has_job = columns.Quotient(blockIdx.x) < Tiles();
    if (has_job) job = JobOf(entry, blockIdx.x, columns);
    if (!has_job && blockIdx.x == 0) ptx::WaitForPreviousKernel();
    return has_job;
  }

 private:
  static __device__ __forceinline__ void WriteGroup(Entry* entry, int group, int first_row,
                                                    int rows, int tiles) {
    if (tiles == 1) {
      *entry = {group, first_row, first_row + rows, static_cast<uint16_t>(rows), 1, 0};
      return;
    }
    const int height = RoundUp(CeilDiv(rows, tiles), kHeightStep);
    const int band_tiles = CeilDiv(tiles, max(tiles / kBandTiles, 1));
#pragma unroll 1
    for (int first = 0; first < tiles; first += band_tiles) {
      Entry band = {group, first_row + first * height, first_row + rows,
                    static_cast<uint16_t>(height),
                    static_cast<uint8_t>(min(band_tiles, tiles - first))};
#pragma unroll 1
      for (; band.place < band.tiles; ++band.place) *entry++ = band;
    }
  }
};

static_assert(sizeof(TileTable::Entry) == TableBytes::kEntry);

// The parts of the columns, which number the jobs with the tiles.
inline Status NumberJobs(const TileTable& table, int64_t parts, Divisor& columns) {
  columns = Divisor::Of(parts);
  return ExpectCountFits("the number of tiles", table.most_tiles * parts);
}

}  // namespace infiniops::cuda::grouped
