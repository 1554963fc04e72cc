// Sorts the slots by their experts: writes the table of tiles, gives each slot a row, and copies
// its token there. A row's results do not depend on its place in its group.
#pragma once

#include "providers/cuda/experts/topk.cuh"
#include "providers/cuda/for_each.cuh"
#include "providers/cuda/grouped/tiles.cuh"

namespace infiniops::cuda::experts {

// In place of a slot's expert or row.
constexpr int kUnused = FusedExperts::kNoExpert, kBad = -2;
constexpr int kMaxExperts = grouped::ExpertsWorkspace::kMaxExperts;

struct Routing {
  Matrix<const int32_t> ids;
  int tokens, slots, experts;
  Divisor topk;
  LayerIndex layer;
  grouped::TileTable table;
  int32_t* slot_rows;
  Matrix<const uint4> states;
  Matrix<uint4> sorted;
  int packets;  // Of a token.

  __device__ __forceinline__ int ExpertOf(int slot) const {
    const int id = ids[topk.Quotient(slot)][topk.Remainder(slot)];
    return InRange(id, experts) || id == kUnused ? id : kBad;
  }

  // For all threads of one block. It leaves each expert's first row in `rows`.
  template <class Expert>
  __device__ __forceinline__ void WriteTable(int* rows, Expert expert_of) const {
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) rows[expert] = 0;
    __syncthreads();
#pragma unroll 4
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      if (const int expert = expert_of(slot); expert >= 0) atomicAdd(rows + expert, 1);
    }
    __syncthreads();
    table.Write(
        layer.Read() == LayerIndex::kBad ? 0 : experts,
        [&](int expert) { return expert < experts ? rows[expert] : 0; },
        [&](int expert, int first_row) { rows[expert] = first_row; });
  }

  // Copies a packet of a token to each of its rows.
  __device__ __forceinline__ void Scatter(uint4 values, int packet, const int* rows) const {
#pragma unroll 4
    for (int slot = 0; slot < topk.value; ++slot) {
      if (const int row = rows[slot]; row >= 0) sorted[row][packet] = values;
    }
  }
};

// The parameters of RouteFewKernel.
struct RouteFewParams {
  Routing routing;
  FoldedRouter folded;
};

constexpr int kFewSlots = 2048, kFewTokens = 256, kFewWarps = 16;
constexpr int kFoldedTokens = kFewWarps;  // For more, a kernel of its own is faster.

// For a decode step, in one launch. Every block finds the experts of all slots. The first writes
// the table. Each other has a token, whose rows it finds by counting the slots that sort before its
// own.
__global__ void __launch_bounds__(kFewWarps* kWarpSize)
    RouteFewKernel(const __grid_constant__ RouteFewParams params) {
  __shared__ int experts[kFewSlots], rows[std::max(kMaxExperts, kFewSlots)];
  const Routing& routing = params.routing;
  const FoldedRouter& folded = params.folded;
  const int token = static_cast<int>(blockIdx.x) - 1, topk = routing.topk.value;
  const int warp = WarpIndex(), lane = threadIdx.x % kWarpSize;
  BeginKernel();
  uint4 first_packet = {};
  if (token >= 0 && threadIdx.x < routing.packets)
    first_packet = routing.states[token][threadIdx.x];

  if (folded.logits.data) {
    if (warp < routing.tokens) {  // A warp ranks each token's logits.
      folded.router.Route(folded.logits[warp], warp == token ? folded.weights[warp] : nullptr,
                          [&](int slot, int id) {
                            experts[warp * topk + slot] = id < routing.experts ? id : kBad;
                            if (warp == token) folded.ids[warp][slot] = id;
                          });
    }
  } else {
    for (int slot = threadIdx.x; slot < routing.slots; slot += blockDim.x) {
      experts[slot] = routing.ExpertOf(slot);
    }
  }
  if (token < 0) return routing.WriteTable(rows, [&](int slot) { return experts[slot]; });

  __syncthreads();
  for (int own = warp; own < topk; own += kFewWarps) {
    const int slot = token * topk + own, expert = experts[slot];
    int before = 0;
#pragma unroll 4
    for (int other = lane; other < routing.slots; other += kWarpSize) {
      before += InRange(experts[other], expert + (other < slot));
    }
    before = __reduce_add_sync(kFullWarp, before);
    if (lane == 0) rows[own] = routing.slot_rows[slot] = expert < 0 ? expert : before;
  }
  __syncthreads();
  for (int packet = threadIdx.x; packet < routing.packets; packet += blockDim.x) {
    routing.Scatter(packet == threadIdx.x ? first_packet : routing.states[token][packet], packet,
                    rows);
  }
}

constexpr int kSortThreads = 1024;

// A counting sort by one block, for more slots.
__global__ void __launch_bounds__(kSortThreads)
    SortKernel(const __grid_constant__ Routing routing) {
  __shared__ int next_rows[kMaxExperts];
  BeginKernel();
  routing.WriteTable(next_rows, [&](int slot) { return routing.ExpertOf(slot); });
  __syncthreads();
#pragma unroll 4
  for (int slot = threadIdx.x; slot < routing.slots; slot += kSortThreads) {
    const int expert = routing.ExpertOf(slot);
    routing.slot_rows[slot] = expert < 0 ? expert : atomicAdd(next_rows + expert, 1);
  }
}

struct ScatterTokens {
  Routing routing;

  __device__ __forceinline__ void operator()(int token, int packet) const {
    routing.Scatter(routing.states[token][packet], packet,
                    routing.slot_rows + token * routing.topk.value);
  }
};

inline bool AreFew(int64_t tokens, int64_t topk) {
  return tokens <= kFewTokens && tokens * topk <= kFewSlots;
}

// Only few tokens can have a folded router.
inline Status Route(const Routing& routing, const FoldedRouter& folded, const Context& context) {
  if (AreFew(routing.tokens, routing.topk.value)) {
    LaunchShape shape{1 + routing.tokens, dim3(kFewWarps * kWarpSize)};
    shape.carveout = kLargestCarveout;  // That of the products.
    return Launch<RouteFewKernel>(context, shape, RouteFewParams{routing, folded});
  }
  INFINIOPS_TRY(Launch<SortKernel>(context, {1, dim3(kSortThreads)}, routing));
  return ForEach(context, routing.tokens, routing.packets, ScatterTokens{routing});
}

}  // namespace infiniops::cuda::experts
