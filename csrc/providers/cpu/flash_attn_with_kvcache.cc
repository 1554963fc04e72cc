#include "providers/cpu/attention.h"
#include "providers/cpu/cache_store.h"
#include "providers/cpu/provider.h"
#include "providers/cpu/rotary.h"

namespace infiniops::cpu {
namespace {

// Applies RoPE to `q` or `k`, with token t of each sequence at position `length + t * step`. If
// there are rotary tables, the result is a view of `storage`.
template <class T>
Tensor Rotated(const FlashAttnWithKvcache& op, const Tensor& tensor, int step,
               std::vector<T>& storage) {
  if (!op.rotary_cos.present) return tensor;
  storage.resize(tensor.shape.count());
  const Tensor rotated = Tensor::Dense(storage.data(), tensor.dtype, tensor.shape);
  const auto from = SlotArray<const T>::Of(tensor, true);
  const auto to = SlotArray<T>::Of(rotated, true);
  const auto cosines = op.rotary_cos.rows<const T>(), sines = op.rotary_sin.rows<const T>();
  const CachedSequences cached = op.sequences();
  Rotation rotation(op.rotary_cos.shape[1], !op.rotary_interleaved, /*inverse=*/false);
  for (int index = 0; index < cached.batch; ++index) {
    const CachedSequences::Lengths sequence = cached.Get(index);
    if (sequence.kind != SequenceKind::kNormal) continue;
    for (int token = 0; token < tensor.shape[1]; ++token) {
      const int position = sequence.length + token * step;
      rotation.SetAngles(cosines[position], sines[position]);
      for (int64_t head = 0; head < tensor.shape[2]; ++head) {
        std::copy_n(from.At(index, token, head), tensor.shape[3], to.At(index, token, head));
        rotation.Rotate(to.At(index, token, head));
      }
    }
  }
  return rotated;
}

template <class T>
void Append(const FlashAttnWithKvcache& op, const Tensor& tokens, const Tensor& cache,
            HeadScales scales) {
  const CachedSequences cached = op.sequences();
  const int layer = LayerOf(op.layer, cache).Read();
  if (layer == LayerIndex::kBad) return;
  const auto from = SlotArray<const T>::Of(tokens, true);
  const auto to = SlotArray<char>::Of(cache, op.layer.present);
  for (int index = 0; index < cached.batch; ++index) {
    const CachedSequences::Lengths sequence = cached.Get(index);
    for (int key = sequence.cached_keys; key < sequence.keys; ++key) {
      const int slot = cached.Slots(index, sequence).Find(key);
      if (slot == SequenceSlots::kBad) continue;
      for (int64_t head = 0; head < cache.shape[-2]; ++head) {
        StoreHead(from.At(index, key - sequence.cached_keys, head), cache.shape[-1], scales[head],
                  cache.dtype, to.At(layer, slot, head));
      }
    }
  }
}

}  // namespace

Status Run(const FlashAttnWithKvcache& op, const Context& context) {
  const CachedSequences cached = op.sequences();
  std::vector<AttentionSequence> sequences;
  for (int index = 0; index < cached.batch; ++index) {
    const CachedSequences::Lengths sequence = cached.Get(index);
    sequences.push_back(
        {sequence.kind, index, cached.queries, sequence.keys, cached.Slots(index, sequence), 0});
  }
  return DispatchFloat(op.q.dtype, [&](auto element) {
    using T = decltype(element);
    std::vector<T> storage;
    if (op.k.present) {
      Append<T>(op, Rotated(op, op.k, 1, storage), op.k_cache, HeadScales::Of(op.k_scale));
      Append<T>(op, op.v, op.v_cache, HeadScales::Of(op.v_scale));
    }
    const Tensor q = Rotated(op, op.q, op.query_position_step(), storage);
    return Attend(op, q, op.k_cache, op.v_cache, sequences, context);
  });
}

}  // namespace infiniops::cpu
