// Writes a consumer warp's 16 rows: to the output, or to the workspace if their tile is split.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"
#include "providers/cuda/attention/softmax.cuh"

namespace infiniops::cuda::attention::hopper {

// The epilogue of one consumer warp. The output passes through shared memory, so that each lane
// stores 16 adjacent bytes. That also frees its registers at once, and the global stores can wait
// until the next work item's first product has started.
template <class T, class Shape>
class WarpOutput {
 public:
  using Sums = float[Shape::kDim / 8][4];

  // `warp` counts among the consumers'.
  __device__ __forceinline__ WarpOutput(const AttentionParams<T>& params, int warp)
      : params_(params), warp_(warp) {}

  __device__ __forceinline__ void Take(const WorkItem& item, const OnlineSoftmax<1>& softmax,
                                       Sums& out) {
    if (Uniform(Rows(item)) <= 0) return;
    const float v_scale = params_.scoring.v_scale[item.kv_head];
    float lses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto ending = softmax.End(0, half, item.poisoned, v_scale);
      lses[half] = ending.lse;
      ScaleRow(out, half, ending.factor);
    }
    if (Uniform(item.splits) > 1) return StorePartial(item, out, lses);

    const int lane = threadIdx.x % kWarpSize, row = OnlineSoftmax<1>::Row(0, lane % 2);
    if (params_.outputs.lse.data && lane % 4 < 2 && row < Rows(item)) {
      params_.outputs.StoreLse(item.sequence, item.kv_head, FirstRow(item) + row,
                               lane % 2 ? lses[1] : lses[0]);
    }
#pragma unroll
    for (int first = 0; first < Shape::kPanels; first += kStagedPanels) {
      if (first > 0) StoreStaged(item, first - kStagedPanels);
      const Panel staging = Unhoisted(Panel{Shared::Staging(warp_)});
#pragma unroll
      for (int step = 0; step < kStagedPanels * kPanelSteps; ++step) {
        ptx::StoreMatrices(
            staging.Address(lane % 16, lane / 16, step / kPanelSteps * 16, step % kPanelSteps * 2),
            AsOperand<T>(out, first * kPanelSteps + step));
      }
    }
    is_staged_ = true;
  }

  // Stores what `Take` left in shared memory, if anything.
  __device__ __forceinline__ void Flush(const WorkItem& item) {
    if (is_staged_) StoreStaged(item, Shape::kPanels - kStagedPanels);
    is_staged_ = false;
  }

 private:
  using Shared = SharedMemory<Shape>;
  using Panel = SharedTile<T, kPanelChannels>;
  static constexpr int kStagedPanels = Shared::kWarpStagingBytes / (16 * kPanelRowBytes);

  __device__ __forceinline__ int Rows(const WorkItem& item) const { return item.rows - 16 * warp_; }
  __device__ __forceinline__ int FirstRow(const WorkItem& item) const {
    return item.first_row + 16 * warp_;
  }

  __device__ __forceinline__ void StorePartial(const WorkItem& item, const Sums& out,
                                               const float (&lses)[2]) const {
    const Workspace& workspace = params_.workspace;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = OnlineSoftmax<1>::Row(0, half);
      const int target = workspace.PartialRow(item.partial, item.kv_head, 16 * warp_ + row);
      const int channels = row < Rows(item) ? params_.head_size : 0;
      if (threadIdx.x % 4 == 0 && channels > 0) workspace.lses[target] = lses[half];
      float* const pairs = workspace.outputs + target * params_.head_size + threadIdx.x % 4 * 2;
#pragma unroll
      for (int block = 0; block < Shape::kDim / 8; ++block) {
        const float2 pair = {out[block][2 * half], out[block][2 * half + 1]};
        if (8 * block < channels) *reinterpret_cast<float2*>(pairs + 8 * block) = pair;
      }
    }
  }

  __device__ __forceinline__ void StoreStaged(const WorkItem& item, int first_panel) const {
    const int chunk = threadIdx.x % Panel::kRowChunks;
    const int lane_channel = first_panel * kPanelChannels + chunk * Panel::kChunkChannels;
    const Panel staging = Unhoisted(Panel{Shared::Staging(warp_)});
    const int rows = Rows(item), first_row = FirstRow(item) + Panel::FilledRow();
    const int sequence = item.sequence, kv_head = item.kv_head;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 16; row += Panel::kFillRows) {
      T* const target = params_.outputs.out.At(sequence, kv_head, first_row + row) + lane_channel;
#pragma unroll
      for (int panel = 0; panel < kStagedPanels; ++panel) {
        const uint4 values = Panel::template At<uint4>(
            staging.Address(Panel::FilledRow(), chunk, 16 * panel + row, 0));
        const bool exists = row + Panel::FilledRow() < rows &&
                            lane_channel + panel * kPanelChannels < params_.head_size;
        ptx::StoreIf(exists, target + panel * kPanelChannels, values);
      }
    }
    __syncwarp();
  }

  const AttentionParams<T>& params_;
  const int warp_;
  bool is_staged_ = false;
};

}  // namespace infiniops::cuda::attention::hopper
