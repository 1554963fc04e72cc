// Each consumer of Hopper's backward kernel has an adder, which waits for the L2 in its place.
#pragma once

#include "providers/cuda/attention/backward/hopper_block.cuh"

namespace infiniops::cuda::attention::backward {

// One lane, which has TMA add the staged dq to the sums, and which takes and passes turns.
template <class T, class Shape>
class HopperAdder {
 public:
  __device__ __forceinline__ HopperAdder(const Call<T>& call, int consumer)
      : call_(call), consumer_(consumer) {}

  __device__ __forceinline__ void Run() {
    for (unsigned use = 0;; ++use) {
      Shared::Requests(consumer_).WaitUntilFull(use);
      const Request request = Shared::Own().requests[consumer_];
      if (Shape::kStagesDq && request.kind == Request::kAddStaged) {
        AddStaged(Shared::StepAt(request.step));
      } else {
        TakeTurn(request.turn);
      }
      if (request.kind == Request::kEnd) return ptx::WaitForBulk();
    }
  }

 private:
  using Shared = HopperShared<Shape>;

  __device__ __forceinline__ void Answer() const { Shared::Requests(consumer_).Empty(0).Arrive(); }

  __device__ __forceinline__ void AddStaged(const Step& step) const {
    const Turn turn = call_.plan.deterministic ? call_.TurnOf(step, consumer_) : Turn{};
    const RowSums& sums = call_.dq.sums;
    const int query = Shape::FirstQuery(consumer_), rows = min(step.rows - query, 64);
    const int first_chunk = Shape::PanelOf(consumer_, 0) * kPanelChunks;
    const int chunks = rows > 0 ? min(sums.chunks - first_chunk, kPanelChunks) : 0;
    turn.Await();
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      ptx::BulkAdd(sums.RowAt(step.head, first_chunk + chunk, step.first_row + query),
                   ptx::SharedAddress(Shared::Staging(consumer_, chunk)),
                   rows * kChunkChannels * sizeof(float));
    }
    ptx::CommitBulk();
    ptx::WaitForBulkReads();
    Answer();
    turn.PassAfterBulk();
  }

  __device__ __forceinline__ void TakeTurn(const Turn& next) {
    if (next.number == 0) Answer();
    held_.Pass();
    if (next.number > 0) next.Await(), Answer();
    held_ = next;
  }

  const Call<T>& call_;
  const int consumer_;
  Turn held_ = {};
};

}  // namespace infiniops::cuda::attention::backward
