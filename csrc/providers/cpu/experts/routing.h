// Sorts the slots of fused_experts by their expert.
#pragma once

#include "providers/cpu/experts/row_blocks.h"

namespace infiniops::cpu {

// A token's use of one expert.
struct Slot {
  int32_t token;
  float weight;
};

// The slots that name an expert. Those of one expert keep their order.
struct Routing {
  std::vector<Slot> slots;
  std::vector<RowBlock> blocks;  // Their rows are indices into `slots`.
  std::vector<bool> is_spoiled;  // For each token, whether it has an id that is out of range.

  explicit Routing(const FusedExperts& op) : is_spoiled(op.tokens()) {
    const auto ids = op.topk_ids.rows<const int32_t>();
    const auto weights = op.topk_weights.rows<const float>();
    const auto for_each_slot = [&](auto body) {
      for (int64_t token = 0; token < op.tokens(); ++token) {
        for (int64_t i = 0; i < op.topk(); ++i) {
          const int32_t id = ids[token][i];
          if (InRange(id, op.experts()))
            body(id, Slot{static_cast<int32_t>(token), weights[token][i]});
          else if (id != FusedExperts::kNoExpert)
            is_spoiled[token] = true;
        }
      }
    };
    std::vector<int64_t> places(op.experts());  // First counts, and then where the next slot goes.
    for_each_slot([&](int32_t id, Slot) { ++places[id]; });
    int64_t total = 0;
    for (int64_t id = 0; id < op.experts(); ++id) {
      AppendBlocks(id, total, places[id], blocks);
      total += std::exchange(places[id], total);
    }
    slots.resize(total);
    for_each_slot([&](int32_t id, Slot slot) { slots[places[id]++] = slot; });
  }
};

}  // namespace infiniops::cpu
