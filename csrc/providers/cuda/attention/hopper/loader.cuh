// The producer warps that copy K and V to shared memory, one step at a time. They divide each
// step's segments among them.
//
// TMA copies a step if all its keys may be read. Any other step is gathered row by row, with zeros
// for the keys that may not be, since even a weight of 0 would let a NaN in V through.
//
// A single warp issues an instruction about every five cycles, and a step lasts about 2,500. So
// these loops are unrolled, and what stays the same during a work item is kept in registers.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"

namespace infiniops::cuda::attention::hopper {

// One of the producer warps that load K and V.
template <class T, class Shape>
class Loader {
 public:
  // `warp` counts among the loaders.
  __device__ __forceinline__ Loader(const AttentionParams<T>& params, int warp)
      : params_(params), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    for (unsigned index = 0;; ++index) {
      Shared::Items().WaitUntilFull(index);
      WorkItem& item = Shared::ItemAt(index);
      const int steps = Uniform(item.steps);
      if (steps == 0) return;
      kv_head_ = Uniform(item.kv_head), layer_ = Uniform(item.layer);
      // Last step first: it is the one to be masked, and under ALiBi it has the largest scores.
      key_ = Uniform(item.first_key) + (steps - 1) * Shape::kKeys;
      unsigned page = LanePage(item, key_);
#pragma unroll 1
      for (int left = steps; left > 0; --left, ++use_, key_ -= Shape::kKeys) {
        if (left == min(steps, kStepsOfNotice)) ArriveAsWarp(Shared::Items().Empty(index));
        const int slot = Slots(item).Slot(key_ + LaneSegmentKey(), page);
        if (left > 1) page = LanePage(item, key_ - Shape::kKeys);
        if (params_.load_method >= LoadMethod::kGather ||
            !__all_sync(kFullWarp, slot >= 0 && IsReadable(item, key_, Shape::kKeys))) {
          Gather(item);
        } else if (params_.load_method == LoadMethod::kTmaPerSegment) {
          CopySegments(slot);
        } else {
          CopyWhole(Uniform(slot));
        }
      }
    }
  }

 private:
  using Shared = SharedMemory<Shape>;
  using Panel = SharedTile<T, kPanelChannels>;
  static constexpr int kSegments = Shape::kKeys / kSegmentKeys,
                       kOwnSegments = CeilDiv(kSegments, kLoaders);
  static constexpr int kPanelBytes = Shape::kKeys * kPanelRowBytes;
  static constexpr int kSegmentBytes = kSegmentKeys * kPanelRowBytes;
  // Fetching the next work item, and loading its queries, lasts about this many steps.
  static constexpr int kStepsOfNotice = 2;

  template <class Callback>
  static __device__ __forceinline__ void ForEachSide(Callback callback) {
    callback(Shared::Keys(), 0);
    callback(Shared::Values(), 1);
  }

  // Calls back for each of this warp's segments, with its index in the warp and in the step.
  template <class Callback>
  __device__ __forceinline__ void ForEachSegment(Callback callback) const {
#pragma unroll
    for (int own = 0; own < kOwnSegments; ++own) {
      const int segment = warp_ + own * kLoaders;
      if (own + 1 < kOwnSegments || segment < kSegments) callback(own, segment);
    }
  }

  __device__ __forceinline__ SequenceSlots Slots(const WorkItem& item) const {
    return params_.table.Row(item.sequence, item.first_slot);
  }

  static __device__ __forceinline__ bool IsReadable(const WorkItem& item, int key, int count) {
    return key >= item.first_readable && key <= item.keys - count;
  }

  // Lane r looks up segment r, a step ahead. For a gather, that at least brings the table into the
  // L1.
  static __device__ __forceinline__ int LaneSegmentKey() {
    return threadIdx.x % kSegments * kSegmentKeys;
  }

  __device__ __forceinline__ unsigned LanePage(const WorkItem& item, int key) const {
    return Slots(item).Page(key + LaneSegmentKey(), IsReadable(item, key + LaneSegmentKey(), 1));
  }

  __device__ __forceinline__ void CopyPanels(int side, uint32_t target, int slot,
                                             ptx::Barrier landed) const {
#pragma unroll
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      ptx::TmaLoad(target + panel * kPanelBytes, params_.kv[side].map,
                   {panel * kPanelChannels, kv_head_, slot, layer_}, landed);
    }
  }

  __device__ __forceinline__ void CopyWhole(int slot) const {
    ForEachSide([&](auto ring, int side) {
      ring.WaitUntilEmpty(use_);
      if (!ptx::ElectOne()) return;
      ring.Full(use_).ArriveExpecting(warp_ == 0 ? Shape::kPanels * kPanelBytes : 0);
      if (warp_ == 0) CopyPanels(side, ring.Buffer(use_), slot, ring.Full(use_));
    });
  }

  __device__ __forceinline__ void CopySegments(int lane_slot) const {
    int slots[kOwnSegments];
#pragma unroll
    for (int own = 0; own < kOwnSegments; ++own) {
      slots[own] = __shfl_sync(kFullWarp, lane_slot, warp_ + own * kLoaders);
    }
    const int bytes = CeilDiv(kSegments - warp_, kLoaders) * Shape::kPanels * kSegmentBytes;
    ForEachSide([&](auto ring, int side) {
      ring.WaitUntilEmpty(use_);
      if (!ptx::ElectOne()) return;
      ring.Full(use_).ArriveExpecting(bytes);
      ForEachSegment([&](int own, int segment) {
        CopyPanels(side, ring.Buffer(use_) + segment * kSegmentBytes, slots[own], ring.Full(use_));
      });
    });
  }

  __device__ __forceinline__ void Gather(WorkItem& item) const {
    int lane_slots[kOwnSegments];
    bool poisoned = false;
    ForEachSegment([&](int own, int segment) {
      const int key = key_ + segment * kSegmentKeys + threadIdx.x % kSegmentKeys;
      const bool is_readable = IsReadable(item, key, 1);
      const int slot = Slots(item).Slot(key, Slots(item).Page(key, is_readable));
      lane_slots[own] = is_readable ? slot : SequenceSlots::kBad;
      poisoned |= is_readable && slot == SequenceSlots::kBad;
    });
    if (poisoned) atomicOr(&item.poisoned, 1);

    ForEachSide([&](auto ring, int side) {
      const HeadSlots<char> head(params_.kv[side].bytes, layer_, kv_head_);
      ring.WaitUntilEmpty(use_);
      if (params_.load_method > LoadMethod::kGather) {
        StartGathering</*float8=*/true>(head, lane_slots, ring.Buffer(use_));
      } else {
        StartGathering</*float8=*/false>(head, lane_slots, ring.Buffer(use_));
      }
      ptx::CommitCopies();
    });
    ForEachSide([&](auto ring, int side) {
      side == 0 ? ptx::WaitForCopies<1>() : ptx::WaitForCopies<0>();
      if (params_.load_method == LoadMethod::kGatherE4M3) Widen<__nv_fp8_e4m3>(ring.Buffer(use_));
      if (params_.load_method == LoadMethod::kGatherE5M2) Widen<__nv_fp8_e5m2>(ring.Buffer(use_));
      ptx::FenceAsyncProxy();
      ArriveAsWarp(ring.Full(use_));
    });
  }

  // This lane's chunk in the first panel, for the rows that are filled together from `row` on.
  static __device__ __forceinline__ uint32_t LaneChunk(uint32_t segment, int row) {
    return Panel{segment}.Address(Panel::FilledRow(), threadIdx.x % Panel::kRowChunks, row, 0);
  }

  // An fp8 chunk lands in the first half of the 16 bytes that it fills once it is converted.
  template <bool kFloat8>
  __device__ __forceinline__ void StartGathering(const HeadSlots<char>& head,
                                                 const int (&lane_slots)[kOwnSegments],
                                                 uint32_t buffer) const {
    constexpr int kElementBytes = kFloat8 ? 1 : sizeof(T);
    const int lane_channel = threadIdx.x % Panel::kRowChunks * Panel::kChunkChannels;
    ForEachSegment([&](int own, int segment) {
#pragma unroll
      for (int row = 0; row < kSegmentKeys; row += Panel::kFillRows) {
        const int slot = Panel::OfFilledRow(lane_slots[own], row);
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          const int channel = panel * kPanelChannels + lane_channel;
          const uint32_t target =
              LaneChunk(buffer + segment * kSegmentBytes, row) + panel * kPanelBytes;
          const char* const source = head[slot] + channel * kElementBytes;
          const bool wanted = slot >= 0 && channel < params_.head_size;
          kFloat8 ? ptx::CopyHalfAsync(target, source, wanted)
                  : ptx::CopyAsync(target, source, wanted);
        }
      }
    });
  }

  // Each lane converts the fp8 chunks that it copied to 16 bits, in place.
  template <class Cache>
  __device__ __forceinline__ void Widen(uint32_t buffer) const {
    constexpr int kChunks = kSegmentKeys / Panel::kFillRows;
#pragma unroll 1
    for (int segment = warp_; segment < kSegments; segment += kLoaders) {
#pragma unroll 1
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        const auto address = [&](int chunk) {
          return LaneChunk(buffer + segment * kSegmentBytes + panel * kPanelBytes,
                           chunk * Panel::kFillRows);
        };
        uint2 bytes[kChunks];
#pragma unroll
        for (int i = 0; i < kChunks; ++i) bytes[i] = Panel::template At<uint2>(address(i));
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          const uint2 low = cuda::Widen<T, Cache>(bytes[i].x),
                      high = cuda::Widen<T, Cache>(bytes[i].y);
          Panel::template At<uint4>(address(i)) = {low.x, low.y, high.x, high.y};
        }
      }
    }
  }

  const AttentionParams<T>& params_;
  const int warp_;
  unsigned use_ = 0;  // Of both rings.
  int kv_head_, layer_, key_;
};

}  // namespace infiniops::cuda::attention::hopper
