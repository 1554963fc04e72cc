// The warps that bring K and V to shared memory, a step at a time. They share its runs of keys.
//
// TMA copies the steps that are wholly readable. Any other is gathered row by row, with zeros for
// the keys that are not, since even a weight of 0 would let a NaN in V through.
//
// A lone warp issues an instruction every five cycles or so, and a step lasts about 2,500. So these
// loops are unrolled, and what a turn does not change is kept in registers.
#pragma once

#include "providers/cuda/attention/hopper/block.cuh"

namespace infiniops::cuda::attention::hopper {

template <class T, class Shape>
class Loader {
 public:
  // `warp` counts among the loaders.
  __device__ __forceinline__ Loader(const Params<T>& params, int warp)
      : params_(params), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    for (unsigned index = 0;; ++index) {
      Shared::Turns().WaitUntilFilled(index);
      Turn& turn = Shared::TurnAt(index);
      const int steps = Uniform(turn.steps);
      if (steps == 0) return;
      kv_head_ = Uniform(turn.kv_head), layer_ = Uniform(turn.layer);
      // Last step first: it is the one to be masked, and under ALiBi it has the largest scores.
      key_ = Uniform(turn.first_key) + (steps - 1) * Shape::kKeys;
      unsigned page = LanePage(turn, key_);
#pragma unroll 1
      for (int left = steps; left > 0; --left, ++use_, key_ -= Shape::kKeys) {
        if (left == min(steps, kStepsOfNotice)) ArriveAsWarp(Shared::Turns().Emptied(index));
        const int slot = Slots(turn).Slot(key_ + LaneRunKey(), page);
        if (left > 1) page = LanePage(turn, key_ - Shape::kKeys);
        if (params_.transport >= Transport::kGather ||
            !__all_sync(kFullWarp, slot >= 0 && IsReadable(turn, key_, Shape::kKeys))) {
          Gather(turn);
        } else if (params_.transport == Transport::kRunBoxes) {
          CopyRuns(slot);
        } else {
          CopyWhole(Uniform(slot));
        }
      }
    }
  }

 private:
  using Shared = SharedMemory<Shape>;
  using Panel = SharedTile<T, kPanelChannels>;
  static constexpr int kRuns = Shape::kKeys / kRunKeys, kOwnRuns = CeilDiv(kRuns, kLoaders);
  static constexpr int kPanelBytes = Shape::kKeys * kPanelRowBytes;
  static constexpr int kRunBytes = kRunKeys * kPanelRowBytes;
  // Taking the next turn, and loading its queries, lasts about this many steps.
  static constexpr int kStepsOfNotice = 2;

  template <class Callback>
  static __device__ __forceinline__ void ForEachSide(Callback callback) {
    callback(Shared::Keys(), 0);
    callback(Shared::Values(), 1);
  }

  // Calls back with the count among this warp's runs, and the run.
  template <class Callback>
  __device__ __forceinline__ void ForEachRun(Callback callback) const {
#pragma unroll
    for (int own = 0; own < kOwnRuns; ++own) {
      const int run = warp_ + own * kLoaders;
      if (own + 1 < kOwnRuns || run < kRuns) callback(own, run);
    }
  }

  __device__ __forceinline__ SequenceSlots Slots(const Turn& turn) const {
    return params_.table.Row(turn.sequence, turn.first_slot);
  }

  static __device__ __forceinline__ bool IsReadable(const Turn& turn, int key, int count) {
    return key >= turn.first_readable && key <= turn.keys - count;
  }

  // Lane r looks up run r, a step ahead. For a gather, that at least brings the table into the L1.
  static __device__ __forceinline__ int LaneRunKey() { return threadIdx.x % kRuns * kRunKeys; }

  __device__ __forceinline__ unsigned LanePage(const Turn& turn, int key) const {
    return Slots(turn).Page(key + LaneRunKey(), IsReadable(turn, key + LaneRunKey(), 1));
  }

  __device__ __forceinline__ void CopyPanels(int side, uint32_t target, int slot,
                                             ptx::Barrier landed) const {
#pragma unroll
    for (int panel = 0; panel < Shape::kPanels; ++panel) {
      ptx::CopyBox(target + panel * kPanelBytes, params_.kv[side].map,
                   {panel * kPanelChannels, kv_head_, slot, layer_}, landed);
    }
  }

  __device__ __forceinline__ void CopyWhole(int slot) const {
    ForEachSide([&](auto ring, int side) {
      ring.WaitUntilEmpty(use_);
      if (!ptx::ElectOne()) return;
      ring.Filled(use_).ArriveExpecting(warp_ == 0 ? Shape::kPanels * kPanelBytes : 0);
      if (warp_ == 0) CopyPanels(side, ring.Buffer(use_), slot, ring.Filled(use_));
    });
  }

  __device__ __forceinline__ void CopyRuns(int lane_slot) const {
    int slots[kOwnRuns];
#pragma unroll
    for (int own = 0; own < kOwnRuns; ++own) {
      slots[own] = __shfl_sync(kFullWarp, lane_slot, warp_ + own * kLoaders);
    }
    const int bytes = CeilDiv(kRuns - warp_, kLoaders) * Shape::kPanels * kRunBytes;
    ForEachSide([&](auto ring, int side) {
      ring.WaitUntilEmpty(use_);
      if (!ptx::ElectOne()) return;
      ring.Filled(use_).ArriveExpecting(bytes);
      ForEachRun([&](int own, int run) {
        CopyPanels(side, ring.Buffer(use_) + run * kRunBytes, slots[own], ring.Filled(use_));
      });
    });
  }

  __device__ __forceinline__ void Gather(Turn& turn) const {
    int lane_slots[kOwnRuns];
    bool poisoned = false;
    ForEachRun([&](int own, int run) {
      const int key = key_ + run * kRunKeys + threadIdx.x % kRunKeys;
      const bool is_readable = IsReadable(turn, key, 1);
      const int slot = Slots(turn).Slot(key, Slots(turn).Page(key, is_readable));
      lane_slots[own] = is_readable ? slot : SequenceSlots::kBad;
      poisoned |= is_readable && slot == SequenceSlots::kBad;
    });
    if (poisoned) atomicOr(&turn.poisoned, 1);

    ForEachSide([&](auto ring, int side) {
      const HeadSlots<char> head(params_.kv[side].bytes, layer_, kv_head_);
      ring.WaitUntilEmpty(use_);
      if (params_.transport > Transport::kGather) {
        StartGathering</*float8=*/true>(head, lane_slots, ring.Buffer(use_));
      } else {
        StartGathering</*float8=*/false>(head, lane_slots, ring.Buffer(use_));
      }
      ptx::CommitCopies();
    });
    ForEachSide([&](auto ring, int side) {
      side == 0 ? ptx::WaitForCopies<1>() : ptx::WaitForCopies<0>();
      if (params_.transport == Transport::kGatherE4M3) Widen<__nv_fp8_e4m3>(ring.Buffer(use_));
      if (params_.transport == Transport::kGatherE5M2) Widen<__nv_fp8_e5m2>(ring.Buffer(use_));
      ptx::FenceAsyncProxy();
      ArriveAsWarp(ring.Filled(use_));
    });
  }

  // This lane's chunk in the first panel, for the rows that are filled together from `row` on.
  static __device__ __forceinline__ uint32_t LaneChunk(uint32_t run, int row) {
    return Panel{run}.Address(Panel::FilledRow(), threadIdx.x % Panel::kRowChunks, row, 0);
  }

  // An fp8 chunk lands in the first half of its place.
  template <bool kFloat8>
  __device__ __forceinline__ void StartGathering(const HeadSlots<char>& head,
                                                 const int (&lane_slots)[kOwnRuns],
                                                 uint32_t buffer) const {
    constexpr int kElementBytes = kFloat8 ? 1 : sizeof(T);
    const int lane_channel = threadIdx.x % Panel::kRowChunks * Panel::kChunkChannels;
    ForEachRun([&](int own, int run) {
#pragma unroll
      for (int row = 0; row < kRunKeys; row += Panel::kFillRows) {
        const int slot = Panel::OfFilledRow(lane_slots[own], row);
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          const int channel = panel * kPanelChannels + lane_channel;
          const uint32_t target = LaneChunk(buffer + run * kRunBytes, row) + panel * kPanelBytes;
          const char* const source = head[slot] + channel * kElementBytes;
          const bool wanted = slot >= 0 && channel < params_.head_size;
          kFloat8 ? ptx::CopyHalfAsync(target, source, wanted)
                  : ptx::CopyAsync(target, source, wanted);
        }
      }
    });
  }

  // Each lane widens the chunks that it copied, in place.
  template <class Cache>
  __device__ __forceinline__ void Widen(uint32_t buffer) const {
    constexpr int kChunks = kRunKeys / Panel::kFillRows;
#pragma unroll 1
    for (int run = warp_; run < kRuns; run += kLoaders) {
#pragma unroll 1
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        const auto address = [&](int chunk) {
          return LaneChunk(buffer + run * kRunBytes + panel * kPanelBytes,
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

  const Params<T>& params_;
  const int warp_;
  unsigned use_ = 0;  // Of both rings.
  int kv_head_, layer_, key_;
};

}  // namespace infiniops::cuda::attention::hopper
