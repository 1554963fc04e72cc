#include <cstring>

#include "providers/cpu/parallel.h"

namespace infiniops::cpu {

Status Run(const ReshapeAndCacheFlash& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.key_cache).Read();
  if (layer == LayerIndex::kBad) return {};
  const int64_t head_size = op.key.shape[2], slots = op.slots();
  // Threads take heads and not tokens, so that of two tokens for one slot the last wins.
  return ForEach(context, op.key.shape[1], op.tokens() * head_size, [&](int64_t head) {
    for (const auto& [tensor, cache] :
         {std::pair(&op.key, &op.key_cache), std::pair(&op.value, &op.value_cache)}) {
      const auto from = SlotArray<const char>::Of(*tensor, false);
      const auto to = SlotArray<char>::Of(*cache, op.layer.present);
      for (int64_t token = 0; token < op.tokens(); ++token) {
        const int slot = op.slot_mapping.as<const int32_t>()[token];
        if (!InRange(slot, slots)) continue;
        std::memmove(to.At(layer, slot, head), from.At(0, token, head),
                     head_size * SizeOf(op.key.dtype));
      }
    }
  });
}

}  // namespace infiniops::cpu
