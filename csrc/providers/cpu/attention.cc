// Divides attention into tasks for the threads, with split-KV (flash-decoding) for long sequences.
// The splits depend only on each sequence's own lengths, so its result is bit for bit the same in
// any batch and on any number of threads.
#include <atomic>
#include <deque>

#include "providers/cpu/attention/few_rows.h"
#include "providers/cpu/attention/many_rows.h"

namespace infiniops::cpu {
namespace {

// Each split has a fixed cost, so their number grows as the square root of the number of keys.
// Powers of two divide evenly among most numbers of threads.
int SplitsOf(int64_t keys, int64_t min_keys_to_split) {
  int splits = 1;
  for (; keys >= min_keys_to_split; keys /= 4) splits *= 2;
  return splits;
}

// A tile, with a task for each split of its keys. The task that ends last stores the results.
class TileJob {
 public:
  TileJob(const AttentionCall& call, const Tile& tile, int min_keys_to_split)
      : call_(call),
        tile_(tile),
        valid_(call.IsValid(*tile.sequence)),
        keys_(valid_ ? call.Visible(tile, 0, tile.rows) : KeyRange{}),
        length_(std::max(keys_.end - keys_.first, 0)),
        partials_(SplitsOf(length_, min_keys_to_split)),
        unfinished_(partials_.size()) {}

  int splits() const { return partials_.size(); }
  int64_t cost() const { return (length_ + 1) * tile_.heads * tile_.rows * call_.head_size; }

  void Run(int split) {
    PartialTile& sums = partials_[split] = PartialTile(tile_, call_.chunks);
    const KeyRange keys = {Bound(split), Bound(split + 1)};
    if (!valid_) {
      sums.Poison();
    } else if (length_ > 0 && tile_.rows <= kFewRows && tile_.heads == call_.kv_heads) {
      DispatchCache(call_.cache_dtype, [&](auto element) {
        FewRows<decltype(element)>(call_, tile_, sums).Attend(keys);
      });
    } else if (length_ > 0) {
      ManyRows(call_, tile_, sums).Attend(keys);
    }
    if (--unfinished_ > 0) return;
    call_.Finish(tile_, partials_.data(), splits());
    for (PartialTile& partial : partials_) partial = PartialTile();  // Frees it.
  }

 private:
  int Bound(int split) const { return keys_.first + length_ * split / splits(); }

  const AttentionCall& call_;
  const Tile tile_;
  const bool valid_;
  const KeyRange keys_;
  const int64_t length_;
  std::vector<PartialTile> partials_;
  std::atomic<int> unfinished_;
};

void AddJobs(const AttentionCall& call, const AttentionSequence& sequence,
             std::deque<TileJob>& jobs) {
  const int rows = sequence.queries * call.group;
  if (rows == 0) return;
  if (rows <= kFewRows) {
    jobs.emplace_back(call, Tile{&sequence, 0, rows, 0, call.kv_heads},
                      /*min_keys_to_split=*/256);
    return;
  }
  // Several tiles already give the threads enough tasks. Under a causal mask the last tile is the
  // longest, so it goes first.
  const int min_keys_to_split = rows > kManyRows ? INT32_MAX : 1024;
  for (int head = 0; head < call.kv_heads; ++head) {
    for (int end = rows; end > 0; end -= kManyRows) {
      const int count = std::min(end, kManyRows);
      jobs.emplace_back(call, Tile{&sequence, end - count, count, head, 1}, min_keys_to_split);
    }
  }
}

}  // namespace

Status Attend(const AttentionOperator& op, const Tensor& q, const Tensor& k, const Tensor& v,
              const std::vector<AttentionSequence>& sequences, const Context& context) {
  const AttentionCall call(op, q, k, v);
  std::deque<TileJob> jobs;
  for (const AttentionSequence& sequence : sequences) AddJobs(call, sequence, jobs);
  std::vector<std::pair<TileJob*, int>> tasks;
  int64_t cost = 0;
  for (TileJob& job : jobs) {
    cost = std::max(cost, job.cost() / job.splits());
    for (int split = 0; split < job.splits(); ++split) tasks.emplace_back(&job, split);
  }
  const auto run = [&](int64_t task) { tasks[task].first->Run(tasks[task].second); };
  return ForEach(context, tasks.size(), cost, run, /*uneven=*/true);
}

}  // namespace infiniops::cpu
