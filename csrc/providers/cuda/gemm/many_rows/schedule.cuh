// How the many-row gemm divides a product among its blocks.
//
//   tile      up to 256 rows by 128 columns of the result, which one block computes at a time.
//   cluster   a pair of blocks whose tiles have the same columns or the same rows. One load (TMA
//             multicast) brings both the operand that they share. Four blocks measured no faster.
//   job       the tiles of a cluster.
//   slab      128 bytes of each row of activations: 64 values along K, or 128 in fp8.
//   panel     the slabs that are loaded together, with their weights.
//   segment   the panels of one job that one cluster computes.
//
// The clusters first take whole jobs in turn. The last jobs, which would leave SMs idle, are then
// laid end to end, and each cluster takes an equal range of their panels (stream-K). The cluster
// that has a job's last panel adds the others' partial sums to its own. It waits only for clusters
// before it, which began earlier and hand on their sums before they wait themselves, so none waits
// for ever.
#pragma once

#include "providers/cuda/elements.cuh"
#include "providers/cuda/plans.h"

namespace infiniops::cuda::gemm::many_rows {

constexpr int kSlabK = 64, kSlabRowBytes = 128;
constexpr int kMaxTileRows = ManyRowsWorkspace::kMaxTileRows;
constexpr int kGroupRows = ManyRowsWorkspace::kTileRowsStep;  // A tile has whole groups of rows.
constexpr int kTileColumns = ManyRowsWorkspace::kTileColumns;
constexpr int kHalfColumns = kTileColumns / 2;  // One warpgroup's.
constexpr int kMostRowsOfLongRing = 208;        // Taller tiles leave room for only three stages.
constexpr int kPairBlocks = 2;

// The next lower height of tile that a format of weights has a loop for, or 0.
template <class Weights>
constexpr int LowerTileRows(int rows) {
  do rows -= kGroupRows;
  while (rows > 0 && !Weights::HasTileRows(rows));
  return rows;
}

struct Schedule {
  int tile_rows;
  int result_columns;  // Of a tile. With a gate it has 64 gates and their `up` columns, so only 64.
  int second_half;     // How many of the weights' columns it lies after the first.
  bool shares_weights;  // Whether a job is two tiles high. Otherwise it is two wide.
  int panels;           // Of a job.
  int slabs;            // Of a panel.

  // Jobs are numbered band by band, and down each column of a band. So the jobs that run together
  // read few different rows and columns, and the L2 holds them.
  int job_rows, band_rows;
  Divisor band_jobs;

  int clusters, whole_jobs;
  int sharers;                // The first clusters, which share the other jobs.
  int share, longer_sharers;  // The first of them take a panel more than `share`.
  // If each job is shared by `ways` clusters of its own, all but the last take `lead` panels fewer,
  // so that their partial sums are on their way while the last still computes.
  Divisor ways;
  int lead;

  INFINIOPS_HOST_DEVICE bool shares_activations() const { return !shares_weights; }

  // Among the panels of the shared jobs.
  INFINIOPS_HOST_DEVICE int FirstPanelOf(int cluster) const {
    return cluster * share + (cluster < longer_sharers ? cluster : longer_sharers) -
           lead * ways.Remainder(cluster);
  }
};

__device__ __forceinline__ int RankInPair() { return blockIdx.x % kPairBlocks; }

struct Segment {
  int first_row, first_column;  // Of this block's tile, in the result.
  int first_panel, end_panel;
  bool is_partial;   // Whether a later cluster finishes the job.
  int contributors;  // If not, how many clusters just before this one have partial sums for it.
};

// This block's segments, in order. Each of its warps walks them for itself.
class Segments {
 public:
  __device__ __forceinline__ Segments(const Schedule& schedule)
      : schedule_(schedule), job_(Cluster()) {
    const bool shares = Cluster() < schedule.sharers;
    begin_ = shares ? schedule.FirstPanelOf(Cluster()) : 0;
    end_ = shares ? schedule.FirstPanelOf(Cluster() + 1) : 0;
  }

  __device__ __forceinline__ bool empty() const {
    return job_ >= schedule_.whole_jobs && begin_ == end_;
  }

  __device__ __forceinline__ Segment Next() {
    Segment segment = {0, 0, 0, schedule_.panels, false, 0};
    int job = job_;
    if (job_ < schedule_.whole_jobs) {
      job_ += schedule_.clusters;
    } else {  // From the end of the range, since another cluster waits for that part.
      const int shared_job = (end_ - 1) / schedule_.panels, start = shared_job * schedule_.panels;
      job = schedule_.whole_jobs + shared_job;
      segment.first_panel = max(begin_ - start, 0), segment.end_panel = end_ - start;
      segment.is_partial = segment.end_panel < schedule_.panels;
      while (!segment.is_partial &&
             schedule_.FirstPanelOf(Cluster() - segment.contributors) > start) {
        ++segment.contributors;
      }
      end_ = start + segment.first_panel;
    }
    Locate(job, segment);
    return segment;
  }

 private:
  __device__ __forceinline__ int Cluster() const { return blockIdx.x / kPairBlocks; }

  __device__ __forceinline__ void Locate(int job, Segment& segment) const {
    const int band = schedule_.band_jobs.Quotient(job), first_row = band * schedule_.band_rows;
    const int within = job - band * schedule_.band_jobs.value;
    const int height = min(schedule_.band_rows, schedule_.job_rows - first_row);
    int row = first_row + within % height, column = within / height;
    if (schedule_.shares_weights) {
      row = kPairBlocks * row + RankInPair();
    } else {
      column = kPairBlocks * column + RankInPair();
    }
    segment.first_row = row * schedule_.tile_rows;
    segment.first_column = column * schedule_.result_columns;
  }

  const Schedule& schedule_;
  int job_, begin_, end_;
};

}  // namespace infiniops::cuda::gemm::many_rows
