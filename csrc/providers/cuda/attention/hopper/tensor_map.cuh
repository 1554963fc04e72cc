// Describes K or V to TMA.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"
#include "providers/cuda/tensor_map.cuh"

namespace infiniops::cuda::attention::hopper {

// As [layers, slots, heads, head_size], in boxes of one panel of one head.
inline TmaTensor TmaTensorOfKv(const Tensor& tensor, bool stacked, int box_slots) {
  const auto bytes = SlotArray<char>::Of(tensor, stacked);
  const int64_t layers = stacked ? tensor.shape[0] : 1;
  return {tensor.data,
          {tensor.shape[-1], tensor.shape[-2], tensor.shape.DropLast(2).count() / layers, layers},
          {0, bytes.head_stride, bytes.slot_stride, bytes.layer_stride},
          {kPanelChannels, 1, box_slots, 1},
          CU_TENSOR_MAP_L2_PROMOTION_L2_128B};
}

}  // namespace infiniops::cuda::attention::hopper
