// A warpgroup that computes 64 query rows of each of its block's turns.
//
// In each round it starts two products, this step's scores and the step before's values, and works
// out the softmax while the second runs. The rounds go on from one turn into the next. Consumers
// start their products in rotation, so that one's softmax also hides behind another's products.
#pragma once

#include "providers/cuda/attention/hopper/output.cuh"
#include "providers/cuda/attention/scores.cuh"
#include "providers/cuda/attention/softmax.cuh"
#include "providers/cuda/ptx/wgmma.cuh"

namespace infiniops::cuda::attention::hopper {

template <class T, class Shape>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params<T>& params, int warp)
      : params_(params), warp_(warp), output_(params, warp) {}

  __device__ __forceinline__ void Run() {
    if (Index() == Shape::kConsumers - 1) LetNextGo();
    for (bool has_turn = BeginTurn(); has_turn;) {
      if (is_short_) {
        FirstRound<kShortKeys>();
      } else {
        FirstRound<kKeys>();
      }
      ClearOutput();
      while (key_ >= first_key_) LaterRound();
      StartValues();
      has_turn = BeginTurn();
      AwaitValues();
      output_.Take(Shared::TurnAt(turns_ - 2), softmax_, out_);
    }
    output_.Flush(Shared::TurnAt(turns_ - 2));
    if (Index() == 0) WaitToGo();  // Leaves the barrier as it was found.
  }

 private:
  using Shared = SharedMemory<Shape>;
  using Panel = SharedTile<T, kPanelChannels>;
  using Softmax = OnlineSoftmax<1>;
  static constexpr int kDim = Shape::kDim, kKeys = Shape::kKeys;
  // Under a causal mask, half of all turns see no more of their last step than this.
  static constexpr int kShortKeys = 64;
  template <int kCount>
  using Scores = float[1][kCount / 8][4];

  __device__ __forceinline__ int Index() const { return warp_ / 4; }

  __device__ __forceinline__ void WaitToGo() const {
    ptx::WaitAtNamedBarrier(1 + Index(), 2 * kWarpgroupSize);
  }
  __device__ __forceinline__ void LetNextGo() const {
    ptx::ArriveAtNamedBarrier(Index() + 1 == Shape::kConsumers ? 1 : 2 + Index(),
                              2 * kWarpgroupSize);
  }

  __device__ __forceinline__ int Position(const Turn& turn, int warp_row) const {
    return turn.position +
           params_.q.Token(turn.first_row + min(16 * warp_ + warp_row, turn.rows - 1));
  }

  // False if there is no more work.
  __device__ __forceinline__ bool BeginTurn() {
    const unsigned index = turns_++;
    Shared::Queries().WaitUntilFilled(index);
    const Turn& turn = Shared::TurnAt(index);
    const int steps = Uniform(turn.steps);
    if (steps == 0) return false;
    if constexpr (Shape::kQueriesInRegisters) {
      const Panel rows = Unhoisted(Panel{Shared::Queries().Buffer(index)}.Skip(16 * warp_));
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        queries_[step] =
            rows.Skip(step / kPanelSteps * Shape::kRows).template LoadA<T>(0, step % kPanelSteps);
      }
      ArriveAsWarp(Shared::Queries().Emptied(index));
    } else {
      ptx::FenceAsyncProxy();
    }
    const HeadScoring<true> scoring(params_.scoring, turn.kv_head, turn.keys);
    scale_ = scoring.scale;
    first_key_ = Uniform(turn.first_key);
    key_ = first_key_ + (steps - 1) * kKeys;
    first_plain_key_ =
        Uniform(scoring.OnlyScales() ? scoring.FirstKey(Position(turn, 15)) : INT_MAX);
    last_plain_key_ = Uniform(scoring.EndKey(Position(turn, 0)) - kKeys);
    const int end_key = scoring.EndKey(Position(turn, 63 - 16 * (warp_ % 4)));
    is_short_ = kShortKeys < kKeys && Uniform(end_key) - key_ <= kShortKeys;
    return true;
  }

  template <int kCount>
  __device__ __forceinline__ void FirstRound() {
    Scores<kCount> scores;
    StartScores<kCount>(scores);
    LetNextGo();
    output_.Flush(Shared::TurnAt(turns_ - 2));
    softmax_ = {};
    AwaitScoresAndWeigh</*pending=*/0>(scores);
    KeepWeights(scores);
  }

  __device__ __forceinline__ void LaterRound() {
    Scores<kKeys> scores;
    StartScores<kKeys>(scores);
    StartValues();
    LetNextGo();
    AwaitScoresAndWeigh</*pending=*/1>(scores);
    // This wait is long over. Its loop keeps ptxas from moving the next one above the exponentials.
    Shared::Values().WaitUntilFilled(use_ - 1);
    AwaitValues();
    Rescale();
    KeepWeights(scores);
  }

  template <int kCount>
  __device__ __forceinline__ void StartScores(Scores<kCount>& scores) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) scores[0][i / 4][i % 4] = 0;
    const auto keys = ptx::SharedOperand::At(Shared::Keys().Buffer(use_), 0);
    const auto queries = ptx::SharedOperand::At(
        Shared::Queries().Buffer(turns_ - 1) + Index() * 64 * kPanelRowBytes, 0);
    Shared::Keys().WaitUntilFilled(use_);
    WaitToGo();
    ptx::BeginProducts();
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const auto offset = [&](int rows) {
        return step / kPanelSteps * rows * kPanelRowBytes + step % kPanelSteps * 16 * sizeof(T);
      };
      if constexpr (Shape::kQueriesInRegisters) {
        ptx::StartProduct<T, kCount, false>(scores[0], queries_[step], keys.Skip(offset(kKeys)),
                                            step > 0);
      } else {
        ptx::StartProduct<T, kCount, false>(scores[0], queries.Skip(offset(Shape::kRows)),
                                            keys.Skip(offset(kKeys)), step > 0);
      }
    }
    ptx::CommitProducts();
  }

  __device__ __forceinline__ void StartValues() {
    constexpr int kColumns = kDim < 128 ? kDim : 128, kPanelBytes = kKeys * kPanelRowBytes;
    const auto values = ptx::SharedOperand::At(Shared::Values().Buffer(use_ - 1), kPanelBytes);
    Shared::Values().WaitUntilFilled(use_ - 1);
    ptx::BeginProducts();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int column = 0; column < kDim; column += kColumns) {
        ptx::StartProduct<T, kColumns, true>(
            out_ + column / 8, weights_[step],
            values.Skip(column / kPanelChannels * kPanelBytes + step * 16 * kPanelRowBytes),
            /*adds=*/true);
      }
    }
    ptx::CommitProducts();
  }

  template <int kPending, int kBlocks>
  __device__ __forceinline__ void AwaitScoresAndWeigh(float (&scores)[1][kBlocks][4]) {
    ptx::WaitForProducts<kPending>();
    ptx::Pin(scores[0]);
    if (ptx::ElectOne()) {
      Shared::Keys().Emptied(use_).Arrive();
      if (!Shape::kQueriesInRegisters && key_ == first_key_) {
        Shared::Queries().Emptied(turns_ - 1).Arrive();
      }
    }
    // The common path scales inside the exponent's multiply-add.
    float scale = scale_;
    if (__builtin_expect(key_ < first_plain_key_ || key_ > last_plain_key_, 0)) {
      const Turn& turn = Shared::TurnAt(turns_ - 1);
      scale =
          HeadScoring<true>(params_.scoring, turn.kv_head, turn.keys)
              .Apply(scores, key_, [&](int, int half) {
                const int row = Softmax::Row(0, half);
                const int head = params_.q.Head(turn.kv_head, turn.first_row + 16 * warp_ + row);
                return QueryScoring{Position(turn, row),
                                    turn.keys > 0 ? params_.scoring.Slope(turn.sequence, head) : 0};
              });
    }
    grew_ = false;
    softmax_.Weigh(scores, scale, [&](int, int half, float factor) {
      factors_[half] = factor;
      grew_ = true;
    });
    ptx::Pin(scores[0]);
  }

  __device__ __forceinline__ void AwaitValues() {
    ptx::WaitForProducts<0>();
    ptx::Pin(out_);
    ptx::Pin(weights_);
    if (ptx::ElectOne()) Shared::Values().Emptied(use_ - 1).Arrive();
  }

  __device__ __forceinline__ void ClearOutput() {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) out_[i / 4][i % 4] = 0;
    ptx::Pin(out_);
  }

  __device__ __forceinline__ void Rescale() {
    if (!grew_) return;
    ScaleRow(out_, 0, factors_[0]);
    ScaleRow(out_, 1, factors_[1]);
    ptx::Pin(out_);
  }

  // Rounds the weights for the next round's product, and moves on a step.
  template <int kBlocks>
  __device__ __forceinline__ void KeepWeights(const float (&scores)[1][kBlocks][4]) {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      weights_[step] = step < kBlocks / 2 ? AsOperand<T>(scores[0], step) : ptx::Fragment{};
    }
    ptx::Pin(weights_);
    ++use_;
    key_ -= kKeys;
  }

  const Params<T>& params_;
  const int warp_;  // Among the consumers'.
  WarpOutput<T, Shape> output_;
  unsigned turns_ = 0;  // Begun so far.
  unsigned use_ = 0;    // Of K's ring, in this round. V's is one behind.

  // Of the newest turn. A step that starts between the plain keys needs only `scale_`.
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
