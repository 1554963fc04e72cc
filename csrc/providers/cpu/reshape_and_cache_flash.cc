#include "providers/cpu/cache_store.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const ReshapeAndCacheFlash& op, const Context& context) {
  const int layer = LayerOf(op.layer, op.key_cache).Read();
  if (layer == LayerIndex::kBad) return {};
  const int64_t head_size = op.key.shape[2], slots = op.slots();
  return DispatchFloat(op.key.dtype, [&](auto element) {
    const auto store = [&](const Tensor& tokens, const Tensor& cache, const Tensor& scales,
                           int64_t head) {
      const auto from = SlotArray<const decltype(element)>::Of(tokens, false);
      const auto to = SlotArray<char>::Of(cache, op.layer.present);
      const float scale = HeadScales::Of(scales)[head];
      for (int64_t token = 0; token < op.tokens(); ++token) {
        const int slot = op.slot_mapping.as<const int32_t>()[token];
        if (!InRange(slot, slots)) continue;
        StoreHead(from.At(0, token, head), head_size, scale, cache.dtype, to.At(layer, slot, head));
      }
    };
    // Threads take heads and not tokens, so that of two tokens for one slot the last wins.
    return ForEach(context, op.key.shape[1], op.tokens() * head_size, [&](int64_t head) {
      store(op.key, op.key_cache, op.k_scale, head);
      store(op.value, op.value_cache, op.v_scale, head);
    });
  });
}

}  // namespace infiniops::cpu
