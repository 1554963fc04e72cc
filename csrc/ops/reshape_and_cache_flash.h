#pragma once

#include "ops/kv_cache.h"

namespace infiniops {

// Stores token t's key and value at slot_mapping[t]. Slots and layers out of range store nothing.
// An fp8 cache gets them divided by their scales, and saturated.
struct ReshapeAndCacheFlash {
  static constexpr const char* kName = "reshape_and_cache_flash";

  Tensor key, value, key_cache, value_cache, slot_mapping, layer, k_scale, v_scale;

  template <class Binder>
  void Bind(Binder& bind) {
    bind.Input("key", key);
    bind.Input("value", value);
    bind.InPlace("key_cache", key_cache);
    bind.InPlace("value_cache", value_cache);
    bind.Input("slot_mapping", slot_mapping);
    bind.OptionalInput("layer", layer);
    bind.OptionalInput("k_scale", k_scale);
    bind.OptionalInput("v_scale", v_scale);
  }

  int64_t tokens() const { return slot_mapping.shape[0]; }
  int64_t slots() const { return key_cache.shape[-4] * key_cache.shape[-3]; }

  Status Validate() const {
    INFINIOPS_TRY(ValidateCaches("key_cache", key_cache, "value_cache", value_cache, layer));
    INFINIOPS_TRY(ValidateScales(k_scale, v_scale, key_cache));
    INFINIOPS_TRY(ExpectFloats("key", key, 3, 3));
    const DType dtype = IsFloat8(key_cache.dtype) ? key.dtype : key_cache.dtype;
    const Shape shape = {key.shape[0], key_cache.shape[-2], key_cache.shape[-1]};
    INFINIOPS_TRY(Expect("key", key, dtype, shape));
    INFINIOPS_TRY(Expect("value", value, dtype, shape));
    INFINIOPS_TRY(ExpectCountFits("the channels of a token", shape[1] * shape[2]));
    INFINIOPS_TRY(ExpectRank("slot_mapping", slot_mapping, 1, 1));
    return Expect("slot_mapping", slot_mapping, DType::kInt32, {std::min(tokens(), shape[0])});
  }

  bool empty() const { return slot_mapping.empty() || key_cache.empty(); }
};

}  // namespace infiniops
