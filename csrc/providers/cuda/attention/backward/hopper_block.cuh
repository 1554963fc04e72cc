// What the warps of Hopper's backward kernel share: its shape, its parameters and its shared
// memory.
#pragma once

#include "providers/cuda/attention/backward/call.cuh"
#include "providers/cuda/attention/hopper/pipeline.cuh"
#include "providers/cuda/ptx/async_copy.cuh"
#include "providers/cuda/ptx/tma.cuh"

namespace infiniops::cuda::attention::backward {

using hopper::kPanelChannels, hopper::kPanelRowBytes, hopper::kPanelSteps;

constexpr int kConsumerWarps = 8, kPanelChunks = kPanelChannels / kChunkChannels;

// Each of two consumer warpgroups has dk and dv of 64 keys and up to 128 channels, which is half of
// its registers. At head size 256 they therefore share their keys, and both compute the scores.
template <int kDimValue>
struct HopperShape {
  static constexpr int kDim = kDimValue, kPanels = kDim / kPanelChannels;
  static constexpr bool kSharesKeys = kDim == 256;
  static constexpr int kKeys = kSharesKeys ? 64 : 128, kRows = kDim == 64 ? 128 : 64;
  static constexpr int kOwnChannels = kSharesKeys ? kDim / 2 : kDim;
  // Whether dq goes through shared memory to TMA, or from the consumers straight to the L2. That
  // is a tenth slower, but head size 256 has no room.
  static constexpr bool kStagesDq = !kSharesKeys;
  static constexpr int kStages = kDim == 128 ? 3 : 2;  // Of Q and dout.
  static constexpr int kThreads = 3 * hopper::kWarpgroupSize;
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;

  // Where in a step's dq a consumer's pieces are. Each has 64 queries of one panel.
  static constexpr int kPieces = kSharesKeys ? 2 : 1;
  static __device__ __forceinline__ int FirstQuery(int consumer) { return consumer * 64 % kRows; }
  static __device__ __forceinline__ int PanelOf(int consumer, int piece) {
    return kPanels > 1 ? consumer * kPieces + piece : 0;
  }
};

template <class T>
struct HopperParams {
  CUtensorMap keys[2];     // K and V.
  CUtensorMap queries[2];  // Q and dout.
  Call<T> call;
};

// What a consumer asks of its adder.
struct alignas(16) Request {
  enum Kind : uint16_t {
    kAddStaged,  // Add the staged dq of `step`.
    kTakeTurn,   // Pass on the consumer's turn, if it has one, and get `turn`.
    kEnd         // The same, for the last time.
  } kind;
  uint16_t step;
  Turn turn;
};

template <class Shape>
struct HopperShared {
  static constexpr int kKeyPanelBytes = Shape::kKeys * kPanelRowBytes;
  static constexpr int kQueryPanelBytes = Shape::kRows * kPanelRowBytes;
  static constexpr int kKeyBytes = Shape::kPanels * kKeyPanelBytes;
  static constexpr int kQueryBytes = Shape::kPanels * kQueryPanelBytes;
  // The scores' gradients are core matrices of 8 keys by 8 queries, queries innermost.
  static constexpr int kGradientBytes = Shape::kRows / 64 * kKeyPanelBytes;
  static constexpr int kStagingBytes = Shape::kStagesDq ? 64 * kPanelChannels * sizeof(float) : 0;
  using Mailbox = hopper::Ring<1, 0>;
  using KeyRing = hopper::Ring<1, 2 * kKeyBytes>;                   // K, then V.
  using QueryRing = hopper::Ring<Shape::kStages, 2 * kQueryBytes>;  // Q, then dout.

  struct Small {
    float lses[Shape::kStages][Shape::kRows], deltas[Shape::kStages][Shape::kRows];
    // Both are still read after their buffers have been released.
    Step steps[8];
    KeyTile tiles[2];
    Request requests[2];
  };

  static constexpr int kQueriesAt = KeyRing::kBytes;
  static constexpr int kGradientsAt = kQueriesAt + QueryRing::kBytes;
  static constexpr int kStagingAt = kGradientsAt + 2 * kGradientBytes;
  static constexpr int kSmallAt = kStagingAt + 2 * kStagingBytes;
  static constexpr int kKeyBarriersAt = kSmallAt + sizeof(Small);
  static constexpr int kQueryBarriersAt = kKeyBarriersAt + KeyRing::kBarrierBytes;
  static constexpr int kMailboxesAt = kQueryBarriersAt + QueryRing::kBarrierBytes;
  static constexpr int kExchangeAt = kMailboxesAt + 2 * Mailbox::kBarrierBytes;
  static constexpr int kBytes = kExchangeAt + ptx::Barrier::kBytes;

  static __device__ __forceinline__ uint32_t Address(int offset) {
    return ptx::SharedAddress(ptx::SwizzledShared()) + offset;
  }
  static __device__ __forceinline__ Small& Own() {
    return *reinterpret_cast<Small*>(ptx::SwizzledShared() + kSmallAt);
  }

  static __device__ __forceinline__ KeyRing Keys() { return {Address(0), Address(kKeyBarriersAt)}; }
  static __device__ __forceinline__ QueryRing Queries() {
    return {Address(kQueriesAt), Address(kQueryBarriersAt)};
  }
  static __device__ __forceinline__ KeyTile& TileAt(unsigned use) { return Own().tiles[use % 2]; }
  static __device__ __forceinline__ Step& StepAt(unsigned use) { return Own().steps[use % 8]; }
  static __device__ __forceinline__ float* Lses(unsigned use) {
    return Own().lses[use % Shape::kStages];
  }
  static __device__ __forceinline__ float* Deltas(unsigned use) {
    return Own().deltas[use % Shape::kStages];
  }
  static __device__ __forceinline__ uint32_t Gradients(unsigned use) {
    return Address(kGradientsAt + use % 2 * kGradientBytes);
  }
  // A chunk of a consumer's piece of dq, laid out as in RowSums.
  static __device__ __forceinline__ float4* Staging(int consumer, int chunk) {
    return reinterpret_cast<float4*>(ptx::SwizzledShared() + kStagingAt + consumer * kStagingBytes +
                                     chunk * (kStagingBytes / kPanelChunks));
  }
  static __device__ __forceinline__ Mailbox Requests(int consumer) {
    return {0, Address(kMailboxesAt + consumer * Mailbox::kBarrierBytes)};
  }
  // Phase n ends when all consumers have written step n's gradients, and read those before.
  static __device__ __forceinline__ ptx::Barrier Exchange() { return {Address(kExchangeAt)}; }

  static __device__ __forceinline__ void InitBarriers() {
    // Every lane that reads `Small` arrives itself: racecheck reports the reads of lanes that
    // another arrives for.
    Keys().Init(1, kConsumerWarps * kWarpSize);
    Queries().Init(1, kConsumerWarps * kWarpSize);
    Exchange().Init(kConsumerWarps);
    for (int consumer = 0; consumer < 2; ++consumer) Requests(consumer).Init(kConsumerWarps / 2, 1);
    ptx::FenceAsyncProxy();
  }
};

}  // namespace infiniops::cuda::attention::backward
