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
        most_pairs_(std::clamp(device.sm_count, 2, ManyRowsWorkspace::kMaxBlocks) / 2) {}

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
          visit(Sharing(whole, left, std::min(left * ways, most_pairs_)));
          if (left * ways <= most_pairs_ && panels_ % ways == 0)
            for (int lead : {1, 2, 4}) {
              Schedule s = Sharing(whole, left, left * ways);
              s.ways = Divisor::Of(ways), s.lead = lead;
              if (lead < s.share) visit(s);
            }
          if (left * ways >= most_pairs_) break;
        }
        // With a wave more to share, no job has more than two parts.
        if (whole.whole_jobs > most_pairs_) visit(Sharing(whole, left + most_pairs_, most_pairs_));
      }
    }
  }

 private:
  static constexpr int kMinSharePanels = 4;
  static constexpr int kMaxSharedPanels =
      1 << 22;  // So that an int numbers those of all shared jobs.
  static constexpr int kBandRows = 2048;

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

  double Estimate(const Schedule& schedule) const {
    const double panel = std::max(4.0 * schedule.tile_rows + 40, 420.0);
    const int waves = CeilDiv(schedule.whole_jobs, schedule.pairs);
    double time = panel * (static_cast<double>(waves) * panels_ + schedule.share) + waves * 600.0;
    if (schedule.sharers)
      time += 1500 + 20.0 * schedule.tile_rows * CeilDiv(panels_, schedule.share);
    return time;
  }

  int rows_, width_, panels_;
  bool gated_;
  int most_pairs_;
};

}  // namespace infiniops::cuda::gemm::many_rows
