// The backward kernel for sm_80 and later, on mma.sync.
//
// A step has two phases, with a barrier before each. In the first, each warp computes a block of
// the weights and of the scores' gradients, and leaves both in shared memory. In the second, it
// multiplies those into its blocks of dq, dk and dv. The next step's queries load meanwhile.
#pragma once

#include "providers/cuda/attention/backward/call.cuh"
#include "providers/cuda/attention/backward/scores.cuh"
#include "providers/cuda/shared_tile.cuh"

namespace infiniops::cuda::attention::backward {

template <int kDimValue, int kKeysValue, int kRowsValue, int kWarpsValue = 8, int kStagesValue = 2>
struct TiledShape {
  static constexpr int kDim = kDimValue, kKeys = kKeysValue, kRows = kRowsValue;
  static constexpr int kWarps = kWarpsValue, kStages = kStagesValue;

  // K and V; the stages of Q and dout; P and dS; the stages of the LSEs and deltas; an item.
  static constexpr int kQueriesAt = 2 * kKeys * kDim * 2, kStageBytes = 2 * kRows * kDim * 2;
  static constexpr int kScoresAt = kQueriesAt + kStages * kStageBytes;
  static constexpr int kLsesAt = kScoresAt + 2 * kKeys * kRows * 2;
  static constexpr int kItemAt = kLsesAt + kStages * 2 * kRows * sizeof(float);
  static constexpr int kBytes = kItemAt + sizeof(int);
};

// sums += a b, for 16 * kTiles rows and 8 * kBlocks columns. `a(tile, step)` and `b(step, pair)`
// give blocks of 16 by 16.
template <class T, int kSteps, int kTiles, int kBlocks, class A, class B>
__device__ __forceinline__ void WarpProduct(float (&sums)[kTiles][kBlocks][4], A a, B b) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::Fragment left[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) left[tile] = a(tile, step);
#pragma unroll
    for (int pair = 0; pair < kBlocks / 2; ++pair) {
      const ptx::Fragment right = b(step, pair);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::Mma<T>(sums[tile][2 * pair], left[tile], right.part[0], right.part[1]);
        ptx::Mma<T>(sums[tile][2 * pair + 1], left[tile], right.part[2], right.part[3]);
      }
    }
  }
}

template <class T, class Shape>
class TiledBlock {
 public:
  __device__ __forceinline__ explicit TiledBlock(const Call<T>& call)
      : call_(call), warp_(WarpIndex()) {}

  __device__ __forceinline__ void Run() {
    const Plan& plan = call_.plan;
    int& next = *reinterpret_cast<int*>(ptx::DynamicShared() + Shape::kItemAt);
    for (int entry = 0;;) {
      __syncthreads();
      if (threadIdx.x == 0) next = atomicAdd(&plan.header->next_item, 1);
      __syncthreads();
      const int item = Uniform(next);
      if (item >= plan.header->items) return;
      entry = plan.FindEntry(item, entry);
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        const KeyTile tile = plan.TileOf(plan.entries[entry], item, side);
        if (tile.steps > 0) RunTile(tile);
      }
    }
  }

 private:
  static constexpr int kDim = Shape::kDim, kKeys = Shape::kKeys, kRows = Shape::kRows;
  // A warp has half of the queries of the scores, and 32 rows of each gradient.
  static constexpr int kScoreKeys = 2 * kKeys / Shape::kWarps, kScoreRows = kRows / 2;
  static constexpr int kKeyGroups = kKeys / 32, kKeyChannels = kDim * kKeyGroups / Shape::kWarps;
  static constexpr int kRowGroups = kRows / 32, kRowChannels = kDim * kRowGroups / Shape::kWarps;
  using Rows = SharedTile<T, kDim>;
  using Scores = SharedTile<T, kRows>;
  using Block = ScoreBlock<T, kScoreRows / 8>;
  using KeySums = float[2][kKeyChannels / 8][4];

  static __device__ __forceinline__ uint32_t Address(int offset) {
    return ptx::SharedAddress(ptx::DynamicShared()) + offset;
  }
  static __device__ __forceinline__ Rows Keys() { return {Address(0)}; }
  static __device__ __forceinline__ Rows Queries(int stage) {
    return {Address(Shape::kQueriesAt + stage * Shape::kStageBytes)};
  }
  static __device__ __forceinline__ Scores Weights() { return {Address(Shape::kScoresAt)}; }
  static __device__ __forceinline__ Scores Gradients() { return Weights().Skip(kKeys); }
  static __device__ __forceinline__ float* Lses(int stage) {
    return reinterpret_cast<float*>(ptx::DynamicShared() + Shape::kLsesAt) + stage * 2 * kRows;
  }

  __device__ __forceinline__ void RunTile(const KeyTile& tile) {
    // Two warps share the waiting for the L2.
    const bool is_passer = call_.plan.deterministic && threadIdx.x == 0;
    const bool is_taker = call_.plan.deterministic && threadIdx.x == kWarpSize;
    KeySums dk = {}, dv = {};
    Fill<kKeys>(Keys(), call_.k, call_.v, tile.kv_head, tile.FirstKeyRow(), tile.keys);
    Step next = call_.plan.StepOf(tile, 0);
    FillQueries(next, 0);
#pragma unroll 1
    for (int index = 0; index < tile.steps; ++index) {
      const Step step = next;
      const int stage = index % Shape::kStages;
      const auto fill_next = [&] {
        if (index + 1 == tile.steps) return;
        next = call_.plan.StepOf(tile, index + 1);
        FillQueries(next, (index + 1) % Shape::kStages);
      };
      ptx::WaitForCopies<0>();
      __syncthreads();
      if (is_passer && index > 0) call_.TurnOf(call_.plan.StepOf(tile, index - 1)).Pass();
      __syncwarp();
      if constexpr (Shape::kStages > 1) fill_next();
      ComputeScores(step, tile.keys, stage);
      if (is_taker) call_.TurnOf(step).Await();
      __syncthreads();
      AddDq(step);
      AddKeySums(dv, Weights(), Queries(stage).Skip(kRows));
      AddKeySums(dk, Gradients(), Queries(stage));
      if constexpr (Shape::kStages == 1) __syncthreads(), fill_next();
    }
    if (is_taker) call_.TurnOf(tile).Await();
    __syncthreads();
    if (is_passer) call_.TurnOf(next).Pass();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      call_.WriteKeys(tile, dk[i], dv[i], warp_ / kKeyGroups * kKeyChannels / kChunkChannels,
                      warp_ % kKeyGroups * 32 + 16 * i);
    }
    __syncthreads();
    if (is_passer) call_.TurnOf(tile).Pass();
  }

  // Half of the warps fill `kCount` rows from each array, one tile after the other.
  template <int kCount>
  __device__ __forceinline__ void Fill(Rows target, const SlotArray<const T>& first,
                                       const SlotArray<const T>& second, int head, int first_row,
                                       int rows) const {
    constexpr int kOwn = 2 * kCount / Shape::kWarps;
    const SlotArray<const T>& array = warp_ * kOwn < kCount ? first : second;
    const int own = warp_ * kOwn % kCount + Rows::FilledRow();
    const T* const source = array.At(0, first_row + own, head);
#pragma unroll
    for (int row = 0; row < kOwn; row += Rows::kFillRows) {
      target.Skip(warp_ * kOwn)
          .Fill(row, source + row * array.slot_stride, own + row < rows, call_.dq.head_size);
    }
  }

  __device__ __forceinline__ void FillQueries(const Step& step, int stage) const {
    Fill<kRows>(Queries(stage), call_.q, call_.dout, step.head, step.first_row, step.rows);
    const int row = threadIdx.x % kRows;
    const float* const source = (threadIdx.x < kRows ? call_.lses : call_.deltas) +
                                int64_t{step.head} * call_.dq.sums.rows + step.first_row + row;
    ptx::CopyWordAsync(ptx::SharedAddress(Lses(stage) + threadIdx.x), source, row < step.rows,
                       threadIdx.x < 2 * kRows);
    ptx::CommitCopies();
  }

  __device__ __forceinline__ void ComputeScores(const Step& step, int keys, int stage) const {
    constexpr int kTiles = kScoreKeys / 16;
    const int key = warp_ / 2 * kScoreKeys, query = warp_ % 2 * kScoreRows;
    const auto multiply = [&](auto& products, Rows keys, Rows queries) {
      WarpProduct<T, kDim / 16>(
          products,
          [&](int tile, int step) { return keys.Skip(key).template LoadA<T>(tile, step); },
          [&](int step, int pair) { return queries.Skip(query).template LoadB<T>(pair, step); });
    };
    typename Block::Products scores[kTiles] = {}, dweights[kTiles] = {};
    const auto block = [&](int tile) {
      return Block{call_.plan.scoring, step, key + 16 * tile, query};
    };
    const auto for_each_tile = [](auto visit) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) visit(tile);
    };
    const float* const all_deltas = Lses(stage) + kRows;
    multiply(scores, Keys(), Queries(stage));
    multiply(dweights, Keys().Skip(kKeys), Queries(stage).Skip(kRows));
    if (call_.plan.scoring.softcap != 0) {
      for_each_tile([&](int tile) { block(tile).Cap(scores[tile], dweights[tile], all_deltas); });
    }
    const auto lses = block(0).Load(Lses(stage));
    for_each_tile([&](int tile) { block(tile).Weigh(scores[tile], lses); });
    const auto deltas = block(0).Load(all_deltas);
    if (block(0).NeedsMask(keys) | block(kTiles - 1).NeedsMask(keys)) {
      for_each_tile([&](int tile) { block(tile).Mask(scores[tile], keys); });
    }
    for_each_tile([&](int tile) {
      Share(Weights().Skip(key), tile, query, scores[tile]);
      block(tile).Differentiate(scores[tile], dweights[tile], deltas);
      Share(Gradients().Skip(key), tile, query, dweights[tile]);
    });
  }

  static __device__ __forceinline__ void Share(Scores target, int tile, int query,
                                               const typename Block::Products& values) {
    typename Block::Operands operands;
    Block::Round(values, operands);
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kScoreRows / 4; ++i) {
      const uint32_t chunk = target.Address(lane / 4, query / 8, 16 * tile + i % 2 * 8, i / 2);
      Scores::template At<uint32_t>(chunk + lane % 4 * 4) = operands[i / 4].part[i % 4];
    }
  }

  // SharedTile::LoadBTransposed, from a channel on that only the warp knows.
  template <class Tile>
  static __device__ __forceinline__ ptx::Fragment LoadTransposed(Tile tile, int first_channel,
                                                                 int row_step, int channel_step) {
    const int lane = threadIdx.x % kWarpSize;
    const Tile from{tile.base + first_channel / 64 * 128};
    return ptx::LoadMatricesTransposed(from.Address(lane % 16, lane / 16 + first_channel % 64 / 8,
                                                    16 * row_step, 2 * channel_step));
  }

  __device__ __forceinline__ void AddDq(const Step& step) {
    const int query = warp_ % kRowGroups * 32, channel = warp_ / kRowGroups * kRowChannels;
    float dq[2][kRowChannels / 8][4] = {};
    WarpProduct<T, kKeys / 16>(
        dq,
        [&](int tile, int step) {
          const int lane = threadIdx.x % kWarpSize;
          return ptx::LoadMatricesTransposed(Gradients().Address(
              lane % 8 + lane / 16 * 8, lane / 8 % 2 + query / 8, 16 * step, 2 * tile));
        },
        [&](int step, int pair) { return LoadTransposed(Keys(), channel, step, pair); });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = query + 16 * i;
      call_.dq.sums.Add(dq[i], step.head, channel / kChunkChannels, step.first_row + row,
                        step.rows - row);
    }
  }

  __device__ __forceinline__ void AddKeySums(KeySums& sums, Scores scores, Rows queries) const {
    const Scores own = scores.Skip(warp_ % kKeyGroups * 32);
    const int channel = warp_ / kKeyGroups * kKeyChannels;
    WarpProduct<T, kRows / 16>(
        sums, [&](int tile, int step) { return own.template LoadA<T>(tile, step); },
        [&](int step, int pair) { return LoadTransposed(queries, channel, step, pair); });
  }

  const Call<T>& call_;
  const int warp_;
};

}  // namespace infiniops::cuda::attention::backward
