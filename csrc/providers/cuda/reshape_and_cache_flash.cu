#include "providers/cuda/float8.cuh"
#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

// The ForEach body of the cache write. A thread stores `kWidth` elements of a token's key, and of
// its value.
template <class T, class Cache, int kWidth>
struct StoreToken {
  SlotArray<const T> key, value;
  SlotArray<Cache> key_cache, value_cache;
  HeadScales k_scale, v_scale;
  const int32_t* slot_mapping;
  LayerIndex layer_index;
  int64_t slots;
  int packets_per_head;

  __device__ void operator()(int64_t token, int64_t column) const {
    const int head = static_cast<int>(column) / packets_per_head;
    const int packet = static_cast<int>(column) - head * packets_per_head;
    const auto k = Packet<T, kWidth>::Load(key.At(0, token, head), packet);
    const auto v = Packet<T, kWidth>::Load(value.At(0, token, head), packet);
    const int slot = slot_mapping[token], layer = layer_index.Read();
    if (!InRange(slot, slots) || layer == LayerIndex::kBad) return;
    AsStored<Cache>(k, k_scale[head]).Store(key_cache.At(layer, slot, head), packet);
    AsStored<Cache>(v, v_scale[head]).Store(value_cache.At(layer, slot, head), packet);
  }
};

template <class T, class Cache, int kWidth>
Status StoreTokens(const ReshapeAndCacheFlash& op, const Context& context) {
  const int packets_per_head = op.key.shape[2] / kWidth;
  return ForEach(
      context, op.tokens(), op.key.shape[1] * packets_per_head,
      StoreToken<T, Cache, kWidth>{
          SlotArray<const T>::Of(op.key, false), SlotArray<const T>::Of(op.value, false),
          SlotArray<Cache>::Of(op.key_cache, op.layer.present),
          SlotArray<Cache>::Of(op.value_cache, op.layer.present), HeadScales::Of(op.k_scale),
          HeadScales::Of(op.v_scale), op.slot_mapping.as<const int32_t>(),
          LayerOf(op.layer, op.key_cache), op.slots(), packets_per_head});
}

}  // namespace

Status Run(const ReshapeAndCacheFlash& op, const Context& context) {
  const int stored_bytes = kPacketBytes / SizeOf(op.key.dtype) * SizeOf(op.key_cache.dtype);
  const bool wide = FitWholePackets(op.key, op.value) && op.key_cache.RowsAlignedTo(stored_bytes) &&
                    op.value_cache.RowsAlignedTo(stored_bytes);
  return DispatchPackets(op.key.dtype, wide, [&](auto type, auto width) {
    const auto store = [&](auto cache) {
      return StoreTokens<typename decltype(type)::type, typename decltype(cache)::type,
                         decltype(width)::value>(op, context);
    };
    return IsFloat8(op.key_cache.dtype) ? DispatchFloat8(op.key_cache.dtype, store) : store(type);
  });
}

}  // namespace infiniops::cuda
