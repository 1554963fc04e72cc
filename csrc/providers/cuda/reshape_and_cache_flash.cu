#include "providers/cuda/for_each.cuh"

namespace infiniops::cuda {
namespace {

template <class Unit>
struct StoreToken {
  SlotArray<const Unit> key, value;
  SlotArray<Unit> key_cache, value_cache;
  const int32_t* slot_mapping;
  LayerIndex layer_index;
  int64_t slots;
  int units_per_head;

  __device__ void operator()(int64_t token, int64_t column) const {
    const int head = static_cast<int>(column) / units_per_head;
    const int unit = static_cast<int>(column) - head * units_per_head;
    const Unit key_unit = key.At(0, token, head)[unit], value_unit = value.At(0, token, head)[unit];
    const int slot = slot_mapping[token], layer = layer_index.Read();
    if (!InRange(slot, slots) || layer == LayerIndex::kBad) return;
    key_cache.At(layer, slot, head)[unit] = key_unit;
    value_cache.At(layer, slot, head)[unit] = value_unit;
  }
};

}  // namespace

Status Run(const ReshapeAndCacheFlash& op, const Context& context) {
  const auto launch = [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    const int units_per_head = UnitsPerRow<Unit>(op.key);
    return ForEach(context, op.tokens(), op.key.shape[1] * units_per_head,
                   StoreToken<Unit>{SlotArray<const Unit>::Of(op.key, false),
                                    SlotArray<const Unit>::Of(op.value, false),
                                    SlotArray<Unit>::Of(op.key_cache, op.layer.present),
                                    SlotArray<Unit>::Of(op.value_cache, op.layer.present),
                                    op.slot_mapping.as<const int32_t>(),
                                    LayerOf(op.layer, op.key_cache), op.slots(), units_per_head});
  };
  return DispatchUnit(launch, op.key, op.value, op.key_cache, op.value_cache);
}

}  // namespace infiniops::cuda
