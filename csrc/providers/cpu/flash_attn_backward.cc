// Divides attention's backward pass into a task for each tile, and fills the rows that no tile has.
#include <deque>

#include "providers/cpu/attention/backward_head.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {
namespace {

// Tiles of different heads never wait for each other, so this many heads' tasks are interleaved.
// With more, more float32 sums would be alive at once.
constexpr size_t kHeadsAtOnce = 8;

Status Fill(const Tensor& gradient, int first_token, int end_token, float value,
            const Context& context) {
  const auto array = SlotArray<char>::Of(gradient, false);
  const int64_t heads = gradient.shape[1], head_size = gradient.shape[2];
  return ForEach(context, (end_token - first_token) * heads, head_size, [&](int64_t row) {
    DispatchFloat(gradient.dtype, [&](auto element) {
      auto* const target =
          reinterpret_cast<decltype(element)*>(array.At(0, first_token + row / heads, row % heads));
      ForEachVector(head_size,
                    [&](int64_t i, int lanes) { Store(target + i, Splat(value), lanes); });
    });
  });
}

// Lists the seen part of each sequence, and stores the gradients of all other rows.
Status FindSeen(const FlashAttnBackward& op, const Context& context,
                std::vector<AttentionSequence>& sequences) {
  int query = 0, key = 0;  // The rows before these are dealt with.
  const auto fill_up_to = [&](int end_query, int end_key, float value) {
    INFINIOPS_TRY(Fill(op.dq, std::exchange(query, end_query), end_query, value, context));
    INFINIOPS_TRY(Fill(op.dk, key, end_key, value, context));
    return Fill(op.dv, std::exchange(key, end_key), end_key, value, context);
  };
  const PackedSequences packed = op.forward.sequences();
  int index = 0;
  for (; index < packed.batch && packed.HasValidBounds(index); ++index) {
    const PackedSequences::Bounds sequence = packed.Get(index, packed.batch);
    const SeenRows seen = SeenRows::Of(sequence, op.forward.mask());
    if (seen.queries == 0 || op.dq.empty()) {
      INFINIOPS_TRY(fill_up_to(query, packed.key_bounds[index], 0));
      INFINIOPS_TRY(fill_up_to(packed.query_bounds[index + 1], packed.key_bounds[index + 1],
                               sequence.kind == SequenceKind::kBad ? kNan : 0));
      continue;
    }
    INFINIOPS_TRY(fill_up_to(seen.first_query, seen.first_key, 0));
    query += seen.queries, key += seen.keys;
    sequences.push_back({sequence.kind, index, seen.queries, seen.keys,
                         packed.table.Row(index, seen.first_key), seen.first_query});
  }
  return fill_up_to(packed.total_queries, packed.total_keys, index < packed.batch ? kNan : 0);
}

// A head's tiles stay in their order.
std::vector<std::pair<BackwardHead*, int>> TasksOf(std::deque<BackwardHead>& heads) {
  std::vector<std::pair<BackwardHead*, int>> tasks;
  for (size_t first = 0; first < heads.size(); first += kHeadsAtOnce) {
    const size_t end = std::min(first + kHeadsAtOnce, heads.size());
    int tiles = 0;
    for (size_t head = first; head < end; ++head) tiles = std::max(tiles, heads[head].tiles());
    for (int tile = 0; tile < tiles; ++tile) {
      for (size_t head = first; head < end; ++head) {
        if (tile < heads[head].tiles()) tasks.emplace_back(&heads[head], tile);
      }
    }
  }
  return tasks;
}

}  // namespace

Status Run(const FlashAttnBackward& op, const Context& context) {
  std::vector<AttentionSequence> sequences;
  INFINIOPS_TRY(FindSeen(op, context, sequences));
  const BackwardCall call(op);
  std::deque<BackwardHead> heads;
  int64_t cost = 0;
  for (const AttentionSequence& sequence : sequences) {
    for (int kv_head = 0; kv_head < call.kv_heads; ++kv_head)
      cost = std::max(cost, heads.emplace_back(call, sequence, kv_head).cost());
  }
  const auto tasks = TasksOf(heads);
  // Threads claim the tasks in order, so a tile waits only for one that a thread has, unless that
  // thread ran out of memory.
  std::atomic<bool> abandoned{false};
  const auto run = [&](int64_t task) {
    try {
      tasks[task].first->Run(tasks[task].second, abandoned);
    } catch (const std::bad_alloc&) {
      abandoned = true;
      throw;
    }
  };
  return ForEach(context, tasks.size(), cost, run, /*uneven=*/true);
}

}  // namespace infiniops::cpu
