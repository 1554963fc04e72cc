// The kernels that pass over all rows, before and after the items. A warp takes eight rows of one
// head: of the queries, or after those, of the keys.
#pragma once

#include "providers/cuda/attention/backward/call.cuh"

namespace infiniops::cuda::attention::backward {

constexpr int kRowWarps = 8, kWarpRows = 8;

template <class T>
struct RowsParams {
  Call<T> call;
  PackedSequences sequences;
  SlotArray<const T> out;
  const float *lse, *dlse;
  int64_t lse_stride, dlse_stride;
  Divisor heads, kv_heads;
  int query_warps;

  struct Row {
    bool is_query, exists;
    int index, head;
  };

  __device__ __forceinline__ Row OwnRow() const {
    const int64_t warp = int64_t{blockIdx.x} * kRowWarps + WarpIndex();
    const bool is_query = warp < query_warps;
    const int number = is_query ? warp : warp - query_warps;
    const Divisor& divisor = is_query ? heads : kv_heads;
    const int index = divisor.Quotient(number) * kWarpRows + threadIdx.x % kWarpSize / 4;
    return {is_query, index < (is_query ? sequences.total_queries : sequences.total_keys), index,
            divisor.Remainder(number)};
  }

  // What a row's gradient is: zeros, NaN, what the items add up, or what one item stores.
  enum class Source { kZeros, kNan, kSums, kItem };

  __device__ __forceinline__ Source SourceOf(const Row& row) const {
    const int tail = call.plan.header->tail;
    const int32_t* const bounds = row.is_query ? sequences.query_bounds : sequences.key_bounds;
    if (tail == 0 || row.index >= bounds[tail]) {
      return tail == sequences.batch ? Source::kZeros : Source::kNan;
    }
    if (row.index < bounds[0]) return Source::kZeros;
    int sequence = 0;
    for (int end = tail; end - sequence > 1;) {
      const int middle = sequence + (end - sequence) / 2;
      (bounds[middle] <= row.index ? sequence : end) = middle;
    }
    const PackedSequences::Bounds found = sequences.Get(sequence, tail);
    if (found.kind == SequenceKind::kBad) return Source::kNan;
    const SeenRows seen = SeenRows::Of(found, call.plan.scoring.mask);
    const int first = row.is_query ? seen.first_query : seen.first_key;
    if (seen.keys == 0 || row.index < first || heads.value == 0) return Source::kZeros;
    return row.is_query || call.plan.splits[sequence] > 1 ? Source::kSums : Source::kItem;
  }
};

// Clears the sums, and gives each query its LSE and its delta.
template <class T>
__global__ void __launch_bounds__(kRowWarps* kWarpSize)
    BackwardPrepareKernel(const __grid_constant__ RowsParams<T> params) {
  using Channels = Packet<T, 8>;
  const Call<T>& call = params.call;
  const auto row = params.OwnRow();
  BeginKernel();
  if (!row.is_query) {
    if (!row.exists || params.SourceOf(row) != RowsParams<T>::Source::kSums) return;
    call.dk.sums.Clear(row.head, row.index);
    call.dv.sums.Clear(row.head, row.index);
    return;
  }
  const T *const out = params.out.At(0, row.index, row.head), *const dout = call.dout.At(
                                                                  0, row.index, row.head);
  const int packets = row.exists ? call.dq.head_size / 8 : 0;
  const bool leads = row.exists && threadIdx.x % 4 == 0;
  const float lse = leads ? params.lse[row.head * params.lse_stride + row.index] : 0;
  float delta = leads && params.dlse ? -params.dlse[row.head * params.dlse_stride + row.index] : 0;
#pragma unroll 4
  for (int packet = threadIdx.x % 4; packet < packets; packet += 4) {
    const Channels a = Channels::Load(out, packet), b = Channels::Load(dout, packet);
#pragma unroll
    for (int i = 0; i < 8; ++i) delta = fmaf(a[i], b[i], delta);
  }
  delta += __shfl_xor_sync(kFullWarp, delta, 1);
  delta += __shfl_xor_sync(kFullWarp, delta, 2);
  if (row.exists) call.dq.sums.Clear(row.head, row.index);
  if (!leads) return;
  const int64_t place = int64_t{row.head} * call.dq.sums.rows + row.index;
  call.lses[place] = lse * kLog2E;
  call.deltas[place] = delta;
}

// Rounds the sums, and fills the rows that no item has written.
template <class T>
__global__ void __launch_bounds__(kRowWarps* kWarpSize)
    BackwardFinishKernel(const __grid_constant__ RowsParams<T> params) {
  using Source = typename RowsParams<T>::Source;
  const auto row = params.OwnRow();
  BeginKernel();
  const Source source = row.exists ? params.SourceOf(row) : Source::kItem;
  if (__all_sync(kFullWarp, source == Source::kItem)) return;
  const float filler = source == Source::kNan ? NAN : 0;
  const auto write = [&](const Gradient<T>& gradient) {
    constexpr int kBatch = 8;  // Chunks that are loaded together.
    T* const target = gradient.result.At(0, row.index, row.head);
    for (int first = 0; first < gradient.sums.chunks; first += kBatch) {
      float4 chunks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        chunks[i] = source == Source::kSums && first + i < gradient.sums.chunks
                        ? gradient.sums.Load(row.head, first + i, row.index)
                        : float4{filler, filler, filler, filler};
      }
#pragma unroll
      for (int i = 0; i < kBatch; i += 2) {
        const int channel = (first + i) * kChunkChannels;
        StoreChunks(chunks[i], chunks[i + 1], gradient.scale, target + channel,
                    source == Source::kItem ? 0 : gradient.head_size - channel);
      }
    }
  };
  write(row.is_query ? params.call.dq : params.call.dk);
  if (!row.is_query) write(params.call.dv);
}

}  // namespace infiniops::cuda::attention::backward
