// Chooses the many-row gemm's schedule, as the candidate with the least estimated time.
#pragma once

#include "providers/cuda/gemm/many_rows/estimate.cuh"

namespace infiniops::cuda::gemm::many_rows {

template <class Weights>
class Planner {
 public:
  // `width` is the result's, so with a gate the weights have twice as many columns.
  Planner(int rows, int width, int size_k, bool gated, const Device& device)
      : rows_(rows),
        width_(width),
        slabs_(CeilDiv<int64_t>(size_k, Weights::kSlabValues)),
        gated_(gated),
        most_pairs_(std::clamp(device.sm_count, 2, ManyRowsWorkspace::kMaxBlocks) / 2),
        device_(device) {}

  Schedule Best() const {
    Schedule best = {};
    double least = INFINITY;
    ForEachCandidate([&](const Schedule& schedule) {
      const double time = Estimate{schedule, Weights::kCosts, rows_, device_}.Cycles();
      if (time < least) best = schedule, least = time;
    });
    return best;
  }

  template <class Visit>
  void ForEachCandidate(Visit visit) const {
    constexpr auto lower = LowerTileRows<Weights>;
    for (int tile_rows = lower(kMaxTileRows + kGroupRows); tile_rows;
         tile_rows = lower(tile_rows)) {
      const int64_t row_tiles = CeilDiv<int64_t>(rows_, tile_rows);
      if (row_tiles * lower(tile_rows) >= rows_) continue;
      ForEachSharing(Unshared(tile_rows, row_tiles, /*shares_weights=*/false), visit);
      if (row_tiles % kPairBlocks) continue;
      ForEachSharing(Unshared(tile_rows, row_tiles, /*shares_weights=*/true), visit);
    }
  }

 private:
  static constexpr int kMinShareSlabs = 4;
  // Of a job, so that an int can number the panels of all shared jobs.
  static constexpr int kMaxSharedPanels = 1 << 22;
  static constexpr int kBandRows = 2048;
  static constexpr int kLeadRows = 768;  // Slabs times rows that take as long as a handover.

  template <class Visit>
  void ForEachSharing(const Schedule& whole, Visit& visit) const {
    visit(whole);
    const int left = whole.whole_jobs % most_pairs_;
    if (left == 0 || whole.panels > kMaxSharedPanels) return;
    for (const int ways : {2, 3, 4, 8}) {
      if (whole.panels < ways * CeilDiv(kMinShareSlabs, whole.slabs)) break;
      Schedule shared = Sharing(whole, left, std::min(left * ways, most_pairs_));
      if (left * ways <= most_pairs_ && whole.panels % ways == 0) {
        shared.ways = Divisor::Of(ways);
        const int rows = Weights::kCosts.Rows(whole.tile_rows) * whole.slabs;
        shared.lead = std::min(kLeadRows / rows / ways, shared.share / 2);
      }
      visit(shared);
      if (left * ways >= most_pairs_) break;
    }
    // With a wave more to share, no job has more than two parts.
    if (whole.whole_jobs > most_pairs_) visit(Sharing(whole, left + most_pairs_, most_pairs_));
  }

  Schedule Unshared(int tile_rows, int row_tiles, bool shares_weights) const {
    Schedule schedule = {};
    schedule.tile_rows = tile_rows;
    schedule.result_columns = gated_ ? kHalfColumns : kTileColumns;
    schedule.second_half = gated_ ? width_ : kHalfColumns;
    schedule.shares_weights = shares_weights;
    schedule.slabs = Weights::SlabsOf(tile_rows);
    schedule.panels = CeilDiv(slabs_, schedule.slabs);
    const int job_columns =
        CeilDiv<int64_t>(width_, schedule.result_columns << schedule.shares_activations());
    schedule.job_rows = row_tiles >> shares_weights;
    const int bands = std::max(rows_ / kBandRows, 1);
    schedule.band_rows = CeilDiv(schedule.job_rows, bands);
    schedule.band_jobs = Divisor::Of(schedule.band_rows * job_columns);
    schedule.whole_jobs = schedule.job_rows * job_columns;
    schedule.clusters = std::min(schedule.whole_jobs, most_pairs_);
    return schedule;
  }

  Schedule Sharing(Schedule schedule, int jobs, int sharers) const {
    schedule.whole_jobs -= jobs;
    schedule.clusters = schedule.whole_jobs > 0 ? most_pairs_ : sharers;
    schedule.sharers = sharers;
    schedule.share = jobs * schedule.panels / sharers;
    schedule.longer_sharers = jobs * schedule.panels % sharers;
    return schedule;
  }

  int rows_, width_, slabs_;
  bool gated_;
  int most_pairs_;
  const Device& device_;
};

}  // namespace infiniops::cuda::gemm::many_rows
