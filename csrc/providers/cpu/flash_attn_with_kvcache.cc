#include "providers/cpu/attention.h"

namespace infiniops::cpu {
namespace {

void Append(const FlashAttnWithKvcache& op, const Tensor& tokens, const Tensor& cache) {
  const CachedSequences cached = op.sequences();
  const int layer = LayerOf(op.layer, cache).Read();
  if (layer == LayerIndex::kBad) return;
  const auto from = SlotArray<const char>::Of(tokens, true);
  const auto to = SlotArray<char>::Of(cache, op.layer.present);
  for (int index = 0; index < cached.batch; ++index) {
    const CachedSequences::Sequence sequence = cached.Get(index);
    for (int key = sequence.cached_keys; key < sequence.keys; ++key) {
      const int slot = cached.Slots(index)[key];
      if (slot == SequenceSlots::kBad) continue;
      for (int64_t head = 0; head < cache.shape[-2]; ++head) {
        std::memmove(to.At(layer, slot, head), from.At(index, key - sequence.cached_keys, head),
                     cache.shape[-1] * SizeOf(cache.dtype));
      }
    }
  }
}

}  // namespace

Status Run(const FlashAttnWithKvcache& op, const Context& context) {
  if (op.k.present) {
    Append(op, op.k, op.k_cache);
    Append(op, op.v, op.v_cache);
  }
  const CachedSequences cached = op.sequences();
  std::vector<AttentionSequence> sequences;
  for (int index = 0; index < cached.batch; ++index) {
    const CachedSequences::Sequence sequence = cached.Get(index);
    sequences.push_back({sequence.kind, static_cast<int>(op.q.shape[1]), sequence.keys,
                         cached.Slots(index), index, 0});
  }
  return DispatchFloat(op.q.dtype, [&](auto element) {
    return Attention<decltype(element)>(op.out, op.q, op.k_cache, op.v_cache, op.layer,
                                        op.softmax_scale, {op.causal})
        .Run(sequences, context);
  });
}

}  // namespace infiniops::cpu
