// Describes K or V to TMA.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"

namespace infiniops::cuda::attention::hopper {

// As [layers, slots, heads, head_size], in boxes of one panel of one head. Channels past the head's
// last arrive as zeros.
inline Status MapSlots(const Tensor& tensor, bool stacked, int box_slots, CUtensorMap& map) {
  // Asking the runtime for it keeps the module from needing the driver's library in order to load.
  static const auto encode = [] {
    void* address = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();
  if (!encode) return Internal("the CUDA driver has no cuTensorMapEncodeTiled");

  const auto bytes = SlotArray<char>::Of(tensor, stacked);
  const int64_t layers = stacked ? tensor.shape[0] : 1;
  const int64_t shape[] = {tensor.shape[-1], tensor.shape[-2],
                           tensor.shape.DropLast(2).count() / layers, layers};
  const int64_t steps[] = {0, bytes.head_stride, bytes.slot_stride, bytes.layer_stride};
  cuuint64_t sizes[4], strides[4];
  for (int axis = 0; axis < 4; ++axis) {
    sizes[axis] = shape[axis];
    strides[axis] =
        shape[axis] > 1 ? steps[axis] : kPacketBytes;  // It must be aligned, used or not.
  }
  const cuuint32_t box[] = {kPanelChannels, 1, static_cast<cuuint32_t>(box_slots), 1};
  const cuuint32_t every_element[] = {1, 1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes, strides + 1, box,
             every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return Internal("CUDA failed while describing keys or values of shape ", tensor.shape, ": error ",
                  static_cast<int>(result));
}

}  // namespace infiniops::cuda::attention::hopper
