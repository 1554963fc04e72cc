// What the warps of a block share: its shape, its parameters, and its shared memory.
#pragma once

#include "providers/cuda/attention/hopper/pipeline.cuh"
#include "providers/cuda/attention/hopper/task.cuh"
#include "providers/cuda/attention/operands.cuh"
#include "providers/cuda/attention/tree.cuh"
#include "providers/cuda/ptx/tma.cuh"

namespace infiniops::cuda::attention::hopper {

constexpr int kLoaders = 3;

// The tile sizes, pipeline stages and register budgets for one head size.
template <int kDimValue>
struct AttentionShape {
  static constexpr int kDim = kDimValue, kPanels = kDim / kPanelChannels;
  static constexpr int kRows = TaskBounds::TileRows(kDim), kKeys = kDim <= 128 ? 128 : 64;
  static constexpr int kConsumers = kRows / 64, kConsumerWarps = 4 * kConsumers;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
  static constexpr int kKeyStages = kDim == 64 ? 4 : 2, kQueryStages = kDim == 64 ? 2 : 1;
  // Keeping Q in registers saves reading it at every step. Only this head size has room for it.
  static constexpr bool kQueriesInRegisters = kDim == 128;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers / 8 * 8;
};

// The way that K and V get to shared memory: one TMA copy for each step, one for each segment, or a
// cp.async gather. A step that TMA cannot take is gathered in any case.
enum class LoadMethod { kTmaPerStep, kTmaPerSegment, kGather, kGatherE4M3, kGatherE5M2 };

// One of K and V, described both for TMA and for a gather.
struct KeysOrValues {
  CUtensorMap map;  // [layers, slots, heads, head_size]
  SlotArray<char> bytes;
};

// The parameters of AttentionKernel.
template <class T>
struct AttentionParams {
  KeysOrValues kv[2];
  AttentionOutputs<T> outputs;
  QueryRows<T> q;
  BlockTable table;
  LayerIndex layer;
  Scoring scoring;  // In base 2.
  Workspace workspace;
  int head_size;
  LoadMethod load_method;
};

// A task for one KV head.
struct WorkItem : Task {
  int kv_head, layer;
};

// The layout of a block's shared memory.
template <class Shape>
struct SharedMemory {
  using QueryRing = Ring<Shape::kQueryStages, Shape::kPanels * Shape::kRows * kPanelRowBytes>;
  using KeyRing = Ring<Shape::kKeyStages, Shape::kPanels * Shape::kKeys * kPanelRowBytes>;

  // The scheduler is at most kQueryStages + 2 work items ahead of the one that a consumer is
  // storing.
  static constexpr int kItems = 8;
  static constexpr int kWarpStagingBytes = 16 * std::min(Shape::kPanels, 2) * kPanelRowBytes;
  static constexpr int kKeysAt = QueryRing::kBytes, kValuesAt = kKeysAt + KeyRing::kBytes;
  static constexpr int kStagingAt = kValuesAt + KeyRing::kBytes;
  static constexpr int kItemsAt = kStagingAt + Shape::kConsumerWarps * kWarpStagingBytes;
  // A work item's tree mask is loaded with its queries, and may be read after they are released.
  static constexpr int kTrees = Shape::kQueryStages + 1;
  static constexpr int kTreesAt = kItemsAt + kItems * sizeof(WorkItem);
  static constexpr int kBarriersAt = kTreesAt + kTrees * sizeof(HiddenKeys);
  static constexpr int kKeyBarriersAt = kBarriersAt + QueryRing::kBarrierBytes;
  static constexpr int kValueBarriersAt = kKeyBarriersAt + KeyRing::kBarrierBytes;
  static constexpr int kItemBarriersAt = kValueBarriersAt + KeyRing::kBarrierBytes;
  static constexpr int kBytes = kItemBarriersAt + 2 * ptx::Barrier::kBytes;

  static __device__ __forceinline__ char* Base() { return ptx::SwizzledShared(); }
  static __device__ __forceinline__ uint32_t Address(int offset) {
    return ptx::SharedAddress(Base()) + offset;
  }

  static __device__ __forceinline__ QueryRing Queries() {
    return {Address(0), Address(kBarriersAt)};
  }
  static __device__ __forceinline__ KeyRing Keys() {
    return {Address(kKeysAt), Address(kKeyBarriersAt)};
  }
  static __device__ __forceinline__ KeyRing Values() {
    return {Address(kValuesAt), Address(kValueBarriersAt)};
  }
  static __device__ __forceinline__ uint32_t Staging(int consumer_warp) {
    return Address(kStagingAt + consumer_warp * kWarpStagingBytes);
  }
  static __device__ __forceinline__ WorkItem& ItemAt(unsigned index) {
    return reinterpret_cast<WorkItem*>(Base() + kItemsAt)[index % kItems];
  }
  static __device__ __forceinline__ HiddenKeys& TreeAt(unsigned index) {
    return reinterpret_cast<HiddenKeys*>(Base() + kTreesAt)[index % kTrees];
  }
  // The loaders get their work items through these. Consumers get theirs with the queries.
  static __device__ __forceinline__ Ring<1, 0> Items() { return {0, Address(kItemBarriersAt)}; }

  static __device__ __forceinline__ void InitBarriers() {
    Queries().Init(1, Shape::kConsumerWarps);
    Keys().Init(kLoaders, Shape::kConsumerWarps);
    Values().Init(kLoaders, Shape::kConsumerWarps);
    Items().Init(kWarpSize, kLoaders);
    ptx::FenceAsyncProxy();
  }
};

}  // namespace infiniops::cuda::attention::hopper
