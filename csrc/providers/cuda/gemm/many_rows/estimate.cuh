// How long a schedule of the many-row gemm takes, in an SM's cycles.
//
// The constants are fitted to times on an H200, for the projections of 1B, 4B and 8B models at 64
// to 8,192 rows. The schedule with the least estimate was 1% slower than the best, on average.
#pragma once

#include <cmath>

#include "providers/cuda/gemm/many_rows/schedule.cuh"

namespace infiniops::cuda::gemm::many_rows {

// What a format of weights changes.
struct WeightCosts {
  double size;        // Of a slab's weights, over that of 16-bit ones.
  int decoding_rows;  // Decoding them takes as long as the products of that many rows.

  // A warp cannot decode while it issues products, so the two overlap only in part.
  double Rows(int tile_rows) const { return std::hypot(tile_rows, decoding_rows); }
};

struct Estimate {
  const Schedule& schedule;
  WeightCosts weights;
  int rows;
  const Device& device;

  double Cycles() const {
    return schedule.whole_jobs / schedule.clusters * Wave(schedule.clusters) +
           Wave(schedule.whole_jobs % schedule.clusters) + SharedJobs();
  }

 private:
  double JobRows() const { return schedule.tile_rows << schedule.shares_weights; }
  double JobColumns() const { return kTileColumns << schedule.shares_activations(); }

  double Wave(int clusters) const {
    constexpr double kSegmentCycles = 90;
    return clusters == 0 ? 0 : Panel(clusters) * schedule.panels + kSegmentCycles;
  }

  // While that many clusters work. The tensor cores, the L2 and memory each set a limit.
  double Panel(int clusters) const {
    // Idle SMs leave their power and their L2 bandwidth to the others.
    constexpr double kCyclesPerRow = 4, kThrottledCyclesPerRow = 0.8;
    constexpr double kL2BytesPerCycle = 54.5, kLeastLoadCycles = 233, kMemoryBytesPerCycle = 2850;
    constexpr double kCyclesPerMissingRow = 4.3;  // TMA is slow to fill a box with zeros.
    constexpr double kShortRingStalls = 0.21;
    constexpr double kWeightsSlowdown = 1.42;  // They miss the L2, where activations hit.

    const int tile_rows = schedule.tile_rows;
    const double busy = static_cast<double>(clusters * kPairBlocks) / device.sm_count;
    const double memory = weights.size * JobColumns() * clusters /
                          std::min(schedule.band_rows, clusters) * kSlabRowBytes /
                          kMemoryBytesPerCycle;
    const double tensor_cores =
        (kCyclesPerRow + kThrottledCyclesPerRow * busy) * weights.Rows(tile_rows) +
        (tile_rows > kMostRowsOfLongRing) * kShortRingStalls * memory;
    const double loaded_rows =
        kWeightsSlowdown * weights.size * (kTileColumns >> schedule.shares_weights) +
        (tile_rows >> schedule.shares_activations());
    const double missing_rows = JobRows() - static_cast<double>(rows) / schedule.job_rows;
    const double l2 = std::max(kSlabRowBytes * loaded_rows * busy / kL2BytesPerCycle,
                               kLeastLoadCycles / schedule.slabs) +
                      kCyclesPerMissingRow * missing_rows;
    // A soft maximum, since limits that are close hold each other up.
    return schedule.slabs *
           std::sqrt(std::hypot(tensor_cores * tensor_cores, l2 * l2, memory * memory));
  }

  double SharedJobs() const {
    constexpr double kHandoverCycles = 1190, kReadCyclesPerRow = 17.2, kWriteCyclesPerRow = 23.5;
    constexpr double kUnevenSlowdown = 1.02;
    if (schedule.sharers == 0) return 0;
    const double panels = Panel(schedule.sharers) * schedule.share;
    const int partial_sums = std::max(CeilDiv(schedule.panels, schedule.share) - 1, 1);
    const double handover = kHandoverCycles + kReadCyclesPerRow * schedule.tile_rows * partial_sums;
    if (schedule.ways.value > 1) return panels + handover;
    return kUnevenSlowdown * panels + handover + kWriteCyclesPerRow * schedule.tile_rows +
           Rereads();
  }

  // Clusters that start at different panels do not read an operand at the same time. So unless the
  // L2 can keep it, each job reads its part from memory again. Most of that is hidden.
  double Rereads() const {
    constexpr double kBytesPerCycle = 28000;
    const double row_bytes = static_cast<double>(schedule.panels) * schedule.slabs * kSlabRowBytes;
    const double jobs =
        static_cast<double>(schedule.FirstPanelOf(schedule.sharers)) / schedule.panels;
    const double height = std::min<double>(schedule.band_rows, jobs);
    const auto reread = [&](double rows_of_job, double different) {
      const bool is_kept = rows_of_job * different * row_bytes <= device.l2_bytes / 3;
      return is_kept ? 0 : rows_of_job * (jobs - different);
    };
    return (reread(weights.size * JobColumns(), jobs / height) + reread(JobRows(), height)) *
           row_bytes / kBytesPerCycle;
  }
};

}  // namespace infiniops::cuda::gemm::many_rows
