// Describes a tensor to TMA.
#pragma once

#include <cuda.h>

#include "providers/cuda/elements.cuh"

namespace infiniops::cuda {

// The description of a tensor that a TMA tensor map is made from. Axes are innermost first. The
// part of a box that lies outside the tensor arrives as zeros. An L2 promotion of 256 bytes
// measured slower than 128.
struct TmaTensor {
  void* data;
  int64_t sizes[4];
  int64_t byte_strides[4];  // The first is not used.
  int box[4];
  CUtensorMapL2promotion promotion;
  // Either its elements are 32-bit words, and a box lands as it is. Or they have 16 bits, and a
  // box's first length is 64, which is one row of the 128-byte swizzle.
  bool is_plain_words = false;

  Status Encode(CUtensorMap& map, const Context& context) const {
    if (context.dry_run) return {};
    // Asking the runtime for it keeps the module from needing the driver's library in order to
    // load.
    static const auto encode = [] {
      void* address = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                       cudaEnableDefault);
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
    }();
    if (!encode) return Internal("the CUDA driver has no cuTensorMapEncodeTiled");

    cuuint64_t lengths[4], strides[4];
    cuuint32_t box_lengths[4];
    for (int axis = 0; axis < 4; ++axis) {
      lengths[axis] = sizes[axis], box_lengths[axis] = box[axis];
      // A stride must be aligned, used or not.
      strides[axis] = sizes[axis] > 1 ? byte_strides[axis] : kPacketBytes;
    }
    const cuuint32_t every_element[] = {1, 1, 1, 1};
    const CUresult result = encode(
        &map, is_plain_words ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
        data, lengths, strides + 1, box_lengths, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
        is_plain_words ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B, promotion,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result == CUDA_SUCCESS) return {};
    return Internal("CUDA failed while describing an operand of shape ",
                    Shape{sizes[3], sizes[2], sizes[1], sizes[0]}, ": error ",
                    static_cast<int>(result));
  }
};

}  // namespace infiniops::cuda
