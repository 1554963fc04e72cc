// The consumer warpgroups of Hopper's backward kernel. A step has five products:
//
//   S' = K Q'    dP' = V dout'    dv += P' dout    dq = dS K    dk += dS' Q
//
// P' and dS' go from one product to the next in registers. dq sums over the keys of both consumers,
// so dS passes through shared memory too, and each consumer computes half of dq. It does so one
// step late. The two then need not keep in time, and one's exponentials overlap the other's
// products.
#pragma once

#include "providers/cuda/attention/backward/hopper_block.cuh"
#include "providers/cuda/attention/backward/scores.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::attention::backward {

template <class T, class Shape>
class HopperConsumer {
 public:
  // `warp` counts among the consumers'.
  __device__ __forceinline__ HopperConsumer(const Call<T>& call, int warp)
      : call_(call), warp_(warp) {}

  __device__ __forceinline__ void Run() {
    for (unsigned use = 0;; ++use) {
      Shared::Keys().WaitUntilFull(use);
      const KeyTile& tile = Shared::TileAt(use);
      const int steps = Uniform(tile.steps);
      if (steps == 0) break;
      KeySums dk = {}, dv = {};
      Preview preview = PreviewOf(steps_, tile);
#pragma unroll 1
      for (int index = 0; index < steps; ++index) {
        RunStep(tile, index == 0, index == steps - 1, preview, dk, dv);
      }
      EndDq(use);
      WriteKeys(tile, dk, dv);
    }
    AwaitAnswer();
    Ask({Request::kEnd});
  }

 private:
  using Shared = HopperShared<Shape>;
  using Block = ScoreBlock<T, Shape::kRows / 8>;
  using KeySums = float[Shape::kOwnChannels / 8][4];
  using QuerySums = float[kPanelChannels / 8][4];  // A piece of dq: 64 queries of one panel.
  static constexpr int kCoreBytes = 128, kCoreRowBytes = Shape::kRows / 8 * kCoreBytes;
  static constexpr int kStepBytes = 16 * kPanelRowBytes;  // Of the rows that one wgmma sums over.

  __device__ __forceinline__ int Index() const { return warp_ / 4; }
  __device__ __forceinline__ int FirstKey() const { return 16 * warp_ % Shape::kKeys; }
  __device__ __forceinline__ int FirstOwnPanel() const {
    return Shape::kSharesKeys ? 2 * Index() : 0;
  }

  template <int kPending, class Sums>
  static __device__ __forceinline__ void Await(Sums& sums) {
    ptx::WgmmaWait<kPending>();
    ptx::FenceOperand(sums);
  }

  __device__ __forceinline__ Block BlockOf(unsigned use) const {
    return {call_.plan.scoring, Shared::StepAt(use), FirstKey(), 0};
  }

  // A product of two operands in shared memory takes all its bandwidth, and loads wait meanwhile.
  // So what a step needs after its first products is loaded during the step before.
  struct Preview {
    typename Block::Columns lses;
    bool needs_mask;
  };

  __device__ __forceinline__ Preview PreviewOf(unsigned use, const KeyTile& tile) const {
    Shared::Queries().WaitUntilFull(use);
    return {BlockOf(use).Load(Shared::Lses(use)), BlockOf(use).NeedsMask(tile.keys)};
  }

  // The first step of a tile has no earlier dq to add, but computes one all the same.
  __device__ __forceinline__ void RunStep(const KeyTile& tile, bool is_first, bool is_last,
                                          Preview& preview, KeySums& dk, KeySums& dv) {
    const Block block = BlockOf(steps_);
    const uint32_t queries = Shared::Queries().Buffer(steps_),
                   douts = queries + Shared::kQueryBytes;
    typename Block::Products scores, dweights;
    typename Block::Operands weights, dscores;
    StartScores(scores, Shared::Keys().Buffer(0), queries);
    StartScores(dweights, Shared::Keys().Buffer(0) + Shared::kKeyBytes, douts);
    Await<1>(scores);
    if (call_.plan.scoring.softcap != 0) {
      Await<0>(dweights);
      block.Cap(scores, dweights, Shared::Deltas(steps_));
    }
    block.Weigh(scores, preview.lses);
    const auto deltas = block.Load(Shared::Deltas(steps_));
    if (preview.needs_mask) block.Mask(scores, tile.keys);
    Await<0>(dweights);
    block.Differentiate(scores, dweights, deltas);
    Block::Round(dweights, dscores);
    Block::Round(scores, weights);

    QuerySums dq;
    Shared::Exchange().Wait(steps_ - 1);
    Share(dscores);
    StartDq(dq, 0);
    StartKeySums(dv, weights, douts);
    AwaitAnswer();
    StartKeySums(dk, dscores, queries);
    if constexpr (!Shape::kStagesDq) ptx::FenceAsyncProxy();
    Await<2>(dq);
    if (!is_first) PutDq(dq, 0);
    if constexpr (Shape::kPieces > 1) {
      StartDq(dq, 1);
      Await<0>(dq);
      if (!is_first) PutDq(dq, 1);
    }
    preview = PreviewOf(steps_ + !is_last, tile);
    if constexpr (Shape::kStagesDq) ptx::FenceAsyncProxy();  // It also covers the staged dq.
    hopper::ArriveAsWarp(Shared::Exchange());
    if constexpr (Shape::kStagesDq) {
      if (!is_first) AskToAddDq();
    } else if (call_.plan.deterministic) {
      Ask({Request::kTakeTurn, 0, call_.TurnOf(block.step, Index())});
    }
    Await<0>(dk);
    ptx::FenceOperand(dv), ptx::FenceOperand(weights), ptx::FenceOperand(dscores);
    Shared::Queries().Empty(steps_++).Arrive();
  }

  // The last step's dq, after which the next tile's keys may load.
  __device__ __forceinline__ void EndDq(unsigned tile_use) {
    Shared::Exchange().Wait(steps_ - 1);
#pragma unroll
    for (int piece = 0; piece < Shape::kPieces; ++piece) {
      QuerySums dq;
      StartDq(dq, piece);
      Await<0>(dq);
      if (piece == Shape::kPieces - 1) Shared::Keys().Empty(tile_use).Arrive();
      AwaitAnswer();
      PutDq(dq, piece);
    }
    if constexpr (Shape::kStagesDq) ptx::FenceAsyncProxy(), AskToAddDq();
  }

  __device__ __forceinline__ void WriteKeys(const KeyTile& tile, const KeySums& dk,
                                            const KeySums& dv) {
    const Turn turn = call_.TurnOf(tile, Index());
    // A consumer that adds dq by itself has the last step's turn to pass on in any case.
    const bool takes_turns = call_.plan.deterministic && (turn.counter || !Shape::kStagesDq);
    if (takes_turns) AwaitAnswer(), Ask({Request::kTakeTurn, 0, turn}), AwaitAnswer();
    call_.WriteKeys(tile, dk, dv, FirstOwnPanel() * kPanelChunks, FirstKey());
    if (takes_turns) Ask({Request::kTakeTurn});
  }

  // Sums over the channels of this consumer's keys and a step's queries.
  __device__ __forceinline__ void StartScores(typename Block::Products& products, uint32_t keys,
                                              uint32_t queries) const {
    const auto a = ptx::WgmmaOperand::At(keys + FirstKey() / 64 * 64 * kPanelRowBytes, 0);
    const auto b = ptx::WgmmaOperand::At(queries, 0);
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < Shape::kDim / 16; ++step) {
      const int panel = step / kPanelSteps, within = step % kPanelSteps * 16 * sizeof(T);
      ptx::Wgmma<T, Shape::kRows, false>(products, a.Skip(panel * Shared::kKeyPanelBytes + within),
                                         b.Skip(panel * Shared::kQueryPanelBytes + within),
                                         step > 0);
    }
    ptx::WgmmaCommit();
  }

  // Sums over a step's queries.
  __device__ __forceinline__ void StartKeySums(KeySums& sums, typename Block::Operands& a,
                                               uint32_t queries) const {
    const auto b = ptx::WgmmaOperand::At(queries + FirstOwnPanel() * Shared::kQueryPanelBytes,
                                         Shared::kQueryPanelBytes);
    ptx::FenceOperand(a), ptx::FenceOperand(sums);
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < Shape::kRows / 16; ++step) {
      ptx::Wgmma<T, Shape::kOwnChannels, true>(sums, a[step], b.Skip(step * kStepBytes), true);
    }
    ptx::WgmmaCommit();
  }

  // Sums over all the tile's keys, for the previous step.
  __device__ __forceinline__ void StartDq(QuerySums& dq, int piece) const {
    const int queries_at = Shape::FirstQuery(Index()) / 8 * kCoreBytes;
    const auto a = ptx::WgmmaOperand::Unswizzled(Shared::Gradients(steps_ - 1) + queries_at,
                                                 kCoreRowBytes, kCoreBytes);
    const auto b = ptx::WgmmaOperand::At(
        Shared::Keys().Buffer(0) + Shape::PanelOf(Index(), piece) * Shared::kKeyPanelBytes, 0);
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < Shape::kKeys / 16; ++step) {
      ptx::Wgmma<T, kPanelChannels, true, true>(dq, a.Skip(step * 2 * kCoreRowBytes),
                                                b.Skip(step * kStepBytes), step > 0);
    }
    ptx::WgmmaCommit();
  }

  __device__ __forceinline__ void Share(const typename Block::Operands& dscores) const {
    if (Shape::kSharesKeys && Index() > 0) return;
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t row = Shared::Gradients(steps_) + (FirstKey() + lane % 16) / 8 * kCoreRowBytes +
                         lane / 16 * kCoreBytes + lane % 8 * kPacketBytes;
#pragma unroll
    for (int step = 0; step < Shape::kRows / 16; ++step) {
      ptx::StoreMatrices(row + step * 2 * kCoreBytes, dscores[step]);
    }
  }

  // Stages a piece of the previous step's dq, or adds it to the sums.
  __device__ __forceinline__ void PutDq(const QuerySums& dq, int piece) const {
    if constexpr (Shape::kStagesDq) {
      const int place = warp_ % 4 * 2 * kWarpSize + threadIdx.x % kWarpSize;
#pragma unroll
      for (int i = 0; i < 2 * kPanelChunks; ++i) {
        Shared::Staging(Index(), i / 2)[place + i % 2 * kWarpSize] = ChunkOf(dq, i / 2, i % 2);
      }
    } else {
      const Step& step = Shared::StepAt(steps_ - 1);
      const int query = 16 * warp_ % Shape::kRows;
      call_.dq.sums.Add(dq, step.head, Shape::PanelOf(Index(), piece) * kPanelChunks,
                        step.first_row + query, step.rows - query);
    }
  }

  // Call it once the last request has its answer.
  __device__ __forceinline__ void Ask(const Request& request) {
    if (threadIdx.x % hopper::kWarpgroupSize == 0) Shared::Own().requests[Index()] = request;
    hopper::ArriveAsWarp(Shared::Requests(Index()).Full(requests_++));
  }

  __device__ __forceinline__ void AskToAddDq() {
    Ask({Request::kAddStaged, static_cast<uint16_t>(steps_ - 1)});
  }

  __device__ __forceinline__ void AwaitAnswer() const {
    Shared::Requests(Index()).WaitUntilEmpty(requests_);
  }

  const Call<T>& call_;
  const int warp_;
  unsigned steps_ = 0, requests_ = 0;  // Of all tiles so far.
};

}  // namespace infiniops::cuda::attention::backward
