// Chooses the many-row gemm's schedule, as the candidate with the least estimated time.
#pragma once

#include "providers/cuda/gemm/many_rows/schedule.cuh"

namespace infiniops::cuda::gemm::many_rows {

class Planner {
 public:
  // `width` is the result's, so with a gate the weights have twice as many columns.
  Planner(int rows, int width, int size_k, bool gated, const Device& device)
      : rows_(rows),
        width_(width),
        panels_(CeilDiv<int64_t>(size_k, kPanelK)),
        gated_(gated),
        most_pairs_(std::clamp(device.sm_count, 2, ManyRowsWorkspace::kMaxBlocks) / 2),
        kept_bytes_(device.l2_bytes / 3) {}

  Schedule Best() const {
    Schedule best = {};
    double least = INFINITY;
    ForEachCandidate([&](const Schedule& schedule) {
      if (const double time = Estimate(schedule); time < least) best = schedule, least = time;
    });
    return best;
  }

  template <class Visit>
  void ForEachCandidate(Visit visit) const {
    for (int tile_rows = kMaxTileRows; tile_rows >= kMinTileRows; tile_rows -= kGroupRows) {
      const int64_t row_tiles = CeilDiv<int64_t>(rows_, tile_rows);
      if (tile_rows > kMinTileRows && row_tiles * (tile_rows - kGroupRows) >= rows_) continue;
      for (const bool shares_weights : {false, true}) {
        if (shares_weights && row_tiles % 2) continue;
        const Schedule whole = Unshared(tile_rows, row_tiles, shares_weights);
        visit(whole);
        const int left = whole.whole_jobs % most_pairs_;
        if (left == 0 || panels_ > kMaxSharedPanels) continue;
        for (const int ways : {2, 3, 4, 8}) {
          if (panels_ < ways * kMinSharePanels) break;
          Schedule shared = Sharing(whole, left, std::min(left * ways, most_pairs_));
          if (left * ways <= most_pairs_ && panels_ % ways == 0) {
            shared.ways = Divisor::Of(ways);
            shared.lead = std::min(kLeadRows / tile_rows / ways, shared.share / 2);
          }
          visit(shared);
          if (left * ways >= most_pairs_) break;
        }
        // With a wave more to share, no job has more than two parts.
        if (whole.whole_jobs > most_pairs_) visit(Sharing(whole, left + most_pairs_, most_pairs_));
      }
    }
  }

 private:
  static constexpr int kMinSharePanels = 4;
  // Of a job, so that an int can number the panels of all shared jobs.
  static constexpr int kMaxSharedPanels = 1 << 22;
  static constexpr int kBandRows = 2048;
  static constexpr int kLeadRows = 768;  // Panels times rows that take as long as a handover.

  Schedule Unshared(int tile_rows, int row_tiles, bool shares_weights) const {
    Schedule schedule = {};
    schedule.tile_rows = tile_rows;
    schedule.result_columns = gated_ ? kHalfColumns : kTileColumns;
    schedule.second_half = gated_ ? width_ : kHalfColumns;
    schedule.shares_weights = shares_weights;
    schedule.panels = panels_;
    const int job_columns = CeilDiv<int64_t>(width_, schedule.result_columns << !shares_weights);
    schedule.job_rows = row_tiles >> shares_weights;
    const int bands = std::max(rows_ / kBandRows, 1);
    schedule.band_rows = CeilDiv(schedule.job_rows, bands);
    schedule.band_jobs = Divisor::Of(schedule.band_rows * job_columns);
    schedule.whole_jobs = schedule.job_rows * job_columns;
    schedule.pairs = std::min(schedule.whole_jobs, most_pairs_);
    return schedule;
  }

  Schedule Sharing(Schedule schedule, int jobs, int sharers) const {
    schedule.whole_jobs -= jobs;
    schedule.pairs = schedule.whole_jobs > 0 ? most_pairs_ : sharers;
    schedule.sharers = sharers;
    schedule.share = jobs * panels_ / sharers;
    schedule.longer_sharers = jobs * panels_ % sharers;
    return schedule;
  }

  // In an SM's cycles. A panel is bound by the tensor cores, by the L2, or by shared memory, which
  // must bring the weights to the tensor cores however few rows they meet.
  double Estimate(const Schedule& schedule) const {
    constexpr double kCyclesPerRow = 4, kSharedMemoryCycles = 420, kL2BytesPerCycle = 44;
    constexpr double kSegmentCycles = 300, kSegmentCyclesPerRow = 2;
    constexpr double kHandoverCycles = 2500, kPartialCyclesPerRow = 12;
    const double rows = schedule.tile_rows;
    const double loaded_rows =
        schedule.shares_weights ? kHalfColumns + rows : kTileColumns + rows / 2;
    const double panel = std::max({kCyclesPerRow * rows, kSharedMemoryCycles,
                                   loaded_rows * kPanelRowBytes / kL2BytesPerCycle});
    const int waves = CeilDiv(schedule.whole_jobs, schedule.pairs);
    const double whole = waves * (panel * panels_ + kSegmentCycles + kSegmentCyclesPerRow * rows);
    if (schedule.sharers == 0) return whole;
    const int parts = std::max(CeilDiv(panels_, schedule.share), 2);
    return whole + panel * schedule.share + kHandoverCycles + kPartialCyclesPerRow * rows * parts +
           RereadCycles(schedule);
  }

  // Pairs that start at different panels do not read an operand at the same time. So unless the L2
  // can keep it, each job reads its part from memory again, which costs power even if it is hidden.
  double RereadCycles(const Schedule& schedule) const {
    constexpr double kBytesPerCycle = 8000;
    if (schedule.ways.value > 1) return 0;
    const double row_bytes = static_cast<double>(panels_) * kPanelRowBytes;
    const double jobs = static_cast<double>(schedule.FirstPanelOf(schedule.sharers)) / panels_;
    const double job_columns = kTileColumns << !schedule.shares_weights;
    const double job_rows = schedule.tile_rows << schedule.shares_weights;
    const double height = std::min<double>(schedule.band_rows, jobs);
    const auto reread = [&](double rows_of_job, double different) {
      return rows_of_job * different * row_bytes > kept_bytes_ ? rows_of_job * (jobs - different)
                                                               : 0;
    };
    return (reread(job_columns, jobs / height) + reread(job_rows, height)) * row_bytes /
           kBytesPerCycle;
  }

  int rows_, width_, panels_;
  bool gated_;
  int most_pairs_;
  int kept_bytes_;  // Of one operand, in the L2.
};

}  // namespace infiniops::cuda::gemm::many_rows
