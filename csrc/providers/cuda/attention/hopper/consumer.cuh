// The consumer warpgroups, which follow FlashAttention-3's schedule.
//
// In each round a consumer issues two wgmma products, Q K^T for this step and P V for the previous
// one, and computes the softmax while the second runs (intra-warpgroup overlap). Named barriers
// make the consumers issue their products one after another, so that one's softmax also overlaps
// another's products (ping-pong). The rounds continue from one work item into the next.
#pragma once

#include "providers/cuda/attention/hopper/output.cuh"
#include "providers/cuda/attention/scores.cuh"
#include "providers/cuda/attention/softmax.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::attention::hopper {

// A warpgroup that computes 64 query rows of each of its block's work items.
template <class T, class Shape>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const AttentionParams<T>& params, int warp)
      : params_(params), warp_(warp), output_(params, warp) {}

  __device__ __forceinline__ void Run() {
    if (Index() == Shape::kConsumers - 1) SignalPingPong();
    for (bool has_item = BeginItem(); has_item;) {
      if (is_short_) {
        FirstRound<kShortKeys>();
      } else {
        FirstRound<kKeys>();
      }
      ClearOutput();
      while (key_ >= first_key_) LaterRound();
      StartValues();
      has_item = BeginItem();
      AwaitValues();
      output_.Take(Shared::ItemAt(items_ - 2), softmax_, out_);
    }
    output_.Flush(Shared::ItemAt(items_ - 2));
    if (Index() == 0) WaitForPingPong();  // Leaves the barrier as it was found.
  }

 private:
  using Shared = SharedMemory<Shape>;
  using Panel = SharedTile<T, kPanelChannels>;
  using Softmax = OnlineSoftmax<1>;
  static constexpr int kDim = Shape::kDim, kKeys = Shape::kKeys;
  // Under a causal mask, half of all work items see at most this many keys of their last step.
  static constexpr int kShortKeys = 64;
  template <int kCount>
  using Scores = float[1][kCount / 8][4];

  __device__ __forceinline__ int Index() const { return warp_ / 4; }

  __device__ __forceinline__ void WaitForPingPong() const {
    ptx::WaitAtNamedBarrier(1 + Index(), 2 * kWarpgroupSize);
  }
  __device__ __forceinline__ void SignalPingPong() const {
    ptx::ArriveAtNamedBarrier(Index() + 1 == Shape::kConsumers ? 1 : 2 + Index(),
                              2 * kWarpgroupSize);
  }

  __device__ __forceinline__ int Position(const WorkItem& item, int warp_row) const {
    return item.position +
           params_.q.Token(item.first_row + min(16 * warp_ + warp_row, item.rows - 1));
  }

  // False if there is no more work.
  __device__ __forceinline__ bool BeginItem() {
    const unsigned index = items_++;
    Shared::Queries().WaitUntilFull(index);
    const WorkItem& item = Shared::ItemAt(index);
    const int steps = Uniform(item.steps);
    if (steps == 0) return false;
    if constexpr (Shape::kQueriesInRegisters) {
      const Panel rows = Unhoisted(Panel{Shared::Queries().Buffer(index)}.Skip(16 * warp_));
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        queries_[step] =
            rows.Skip(step / kPanelSteps * Shape::kRows).template LoadA<T>(0, step % kPanelSteps);
      }
      ArriveAsWarp(Shared::Queries().Empty(index));
    } else {
      ptx::FenceAsyncProxy();
    }
    const HeadScoring<true> scoring(params_.scoring, item.kv_head, item.keys);
    scale_ = scoring.scale;
    first_key_ = Uniform(item.first_key);
    key_ = first_key_ + (steps - 1) * kKeys;
    first_plain_key_ =
        Uniform(scoring.OnlyScales() ? scoring.FirstKey(Position(item, 15)) : INT_MAX);
    last_plain_key_ = Uniform(scoring.EndOfSeenKeys(Position(item, 0)) - kKeys);
    const int end_key = scoring.EndKey(Position(item, 63 - 16 * (warp_ % 4)));
    is_short_ = kShortKeys < kKeys && Uniform(end_key) - key_ <= kShortKeys;
    return true;
  }

  template <int kCount>
  __device__ __forceinline__ void FirstRound() {
    Scores<kCount> scores;
    StartScores<kCount>(scores);
    SignalPingPong();
    output_.Flush(Shared::ItemAt(items_ - 2));
    softmax_ = {};
    AwaitScoresAndSoftmax</*pending=*/0>(scores);
    KeepWeights(scores);
  }

  __device__ __forceinline__ void LaterRound() {
    Scores<kKeys> scores;
    StartScores<kKeys>(scores);
    StartValues();
    SignalPingPong();
    AwaitScoresAndSoftmax</*pending=*/1>(scores);
    // This wait returns at once. It is here because its loop keeps ptxas from moving the next wait
    // above the exponentials.
    Shared::Values().WaitUntilFull(use_ - 1);
    AwaitValues();
    Rescale();
    KeepWeights(scores);
  }

  template <int kCount>
  __device__ __forceinline__ void StartScores(Scores<kCount>& scores) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) scores[0][i / 4][i % 4] = 0;
    const auto keys = ptx::WgmmaOperand::At(Shared::Keys().Buffer(use_), 0);
    const auto queries = ptx::WgmmaOperand::At(
        Shared::Queries().Buffer(items_ - 1) + Index() * 64 * kPanelRowBytes, 0);
    Shared::Keys().WaitUntilFull(use_);
    WaitForPingPong();
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const auto offset = [&](int rows) {
        return step / kPanelSteps * rows * kPanelRowBytes + step % kPanelSteps * 16 * sizeof(T);
      };
      if constexpr (Shape::kQueriesInRegisters) {
        ptx::Wgmma<T, kCount, false>(scores[0], queries_[step], keys.Skip(offset(kKeys)), step > 0);
      } else {
        ptx::Wgmma<T, kCount, false>(scores[0], queries.Skip(offset(Shape::kRows)),
                                     keys.Skip(offset(kKeys)), step > 0);
      }
    }
    ptx::WgmmaCommit();
  }

  __device__ __forceinline__ void StartValues() {
    constexpr int kColumns = kDim < 128 ? kDim : 128, kPanelBytes = kKeys * kPanelRowBytes;
    const auto values = ptx::WgmmaOperand::At(Shared::Values().Buffer(use_ - 1), kPanelBytes);
    Shared::Values().WaitUntilFull(use_ - 1);
    ptx::WgmmaFence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int column = 0; column < kDim; column += kColumns) {
        ptx::Wgmma<T, kColumns, true>(
            out_ + column / 8, weights_[step],
            values.Skip(column / kPanelChannels * kPanelBytes + step * 16 * kPanelRowBytes),
            /*adds=*/true);
      }
    }
    ptx::WgmmaCommit();
  }

  template <int kPending, int kBlocks>
  __device__ __forceinline__ void AwaitScoresAndSoftmax(float (&scores)[1][kBlocks][4]) {
    ptx::WgmmaWait<kPending>();
    ptx::FenceOperand(scores[0]);
    if (ptx::ElectOne()) {
      Shared::Keys().Empty(use_).Arrive();
      if (!Shape::kQueriesInRegisters && key_ == first_key_) {
        Shared::Queries().Empty(items_ - 1).Arrive();
      }
    }
    // The common path scales inside the exponent's multiply-add.
    float scale = scale_;
    if (__builtin_expect(key_ < first_plain_key_ || key_ > last_plain_key_, 0)) {
      const WorkItem& item = Shared::ItemAt(items_ - 1);
      scale = HeadScoring<true>(params_.scoring, item.kv_head, item.keys)
                  .Apply(scores, key_, [&](int, int half) {
                    const int row = Softmax::Row(0, half);
                    const int head =
                        params_.q.Head(item.kv_head, item.first_row + 16 * warp_ + row);
                    const int position = Position(item, row);
                    return TreeQueryScoring{
                        {position, item.keys > 0 ? params_.scoring.Slope(item.sequence, head) : 0},
                        &Shared::TreeAt(items_ - 1).of_query[position - item.position]};
                  });
    }
    grew_ = false;
    softmax_.UpdateSoftmax(scores, scale, [&](int, int half, float factor) {
      factors_[half] = factor;
      grew_ = true;
    });
    ptx::FenceOperand(scores[0]);
  }

  __device__ __forceinline__ void AwaitValues() {
    ptx::WgmmaWait<0>();
    ptx::FenceOperand(out_);
    ptx::FenceOperand(weights_);
    if (ptx::ElectOne()) Shared::Values().Empty(use_ - 1).Arrive();
  }

  __device__ __forceinline__ void ClearOutput() {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out_[i / 4][i % 4] = 0;
    ptx::FenceOperand(out_);
  }

  __device__ __forceinline__ void Rescale() {
    if (!grew_) return;
    ScaleRow(out_, 0, factors_[0]);
    ScaleRow(out_, 1, factors_[1]);
    ptx::FenceOperand(out_);
  }

  // Rounds the weights for the next round's product, and moves on a step.
  template <int kBlocks>
  __device__ __forceinline__ void KeepWeights(const float (&scores)[1][kBlocks][4]) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      weights_[step] = step < kBlocks / 2 ? AsOperand<T>(scores[0], step) : ptx::Fragment{};
    }
    ptx::FenceOperand(weights_);
    ++use_;
    key_ -= kKeys;
  }

  const AttentionParams<T>& params_;
  const int warp_;  // Among the consumers'.
  WarpOutput<T, Shape> output_;
  unsigned items_ = 0;  // Begun so far.
  unsigned use_ = 0;    // Of K's ring, in this round. V's is one behind.

  // The state of the newest work item. A step whose first key lies between the two plain keys needs
  // no mask, softcap or bias, only `scale_`.
  int key_, first_key_, first_plain_key_, last_plain_key_;
  bool is_short_;  // Whether its last step has no more than kShortKeys for this warpgroup.
  float scale_;
  ptx::Fragment queries_[kDim / 16];
  Softmax softmax_;

  ptx::Fragment weights_[kKeys / 16];
  float out_[kDim / 8][4];
  bool grew_;  // Whether `out_` must be scaled by `factors_`.
  float factors_[2];
};

}  // namespace infiniops::cuda::attention::hopper
