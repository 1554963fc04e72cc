// The split-K reduction. It adds up the partial sums of a cluster's blocks through distributed
// shared memory, in a fixed order, and stores the result.
#pragma once

#include "providers/cuda/gate.cuh"
#include "providers/cuda/gemm/epilogue.cuh"
#include "providers/cuda/gemm/hopper/layout.cuh"
#include "providers/cuda/ptx/cluster.cuh"

namespace infiniops::cuda::gemm::hopper {

// The result of Hopper's gemm, and the steps that write it.
template <class T>
struct Output {
  static constexpr int kQuad = 4, kTileQuads = kTileColumns / kQuad;

  Epilogue<T> epilogue;
  Matrix<char> out;  // The gemm's, or the gate's.
  int rows, width;
  bool quads_are_aligned;
  Activation activation;

  template <class Op>
  static Output Of(const ProductFold<Op>& fold) {
    const Tensor& out = fold.gate ? fold.gate->out : fold.gemm.out;
    return {Epilogue<T>::Of(fold.gemm),
            Matrix<char>::Of(out),
            static_cast<int>(fold.gemm.rows()),
            static_cast<int>(out.shape[-1]),
            out.RowsAlignedTo(kQuad * SizeOf(out.dtype)),
            fold.activation()};
  }

  // The consumers call this first. Without it the kernel would end with a wait for memory.
  template <class Shape>
  __device__ __forceinline__ void PrefetchBias(const Layout& layout, const BlockWork& work) const {
    const int column = work.first_column + threadIdx.x;
    if (!epilogue.bias.data || column >= width) return;
    ptx::PrefetchToL2(epilogue.bias.data + column * epilogue.bias_step);
    if (Shape::kTiles == 1 || IsWide<Shape>(layout)) return;
    ptx::PrefetchToL2(epilogue.bias.data + (width + column) * epilogue.bias_step);
  }

  // The consumers call this once all of them are done with the ring. One warpgroup has all the
  // tiles, or each has one.
  template <class Shape, int kOwnTiles>
  __device__ __forceinline__ void StorePartialSums(
      const float (&sums)[kOwnTiles][Shape::kRows / 8][4]) const {
    const int lane = threadIdx.x % kWarpSize, first_column = 16 * WarpIndex() + lane / 4;
#pragma unroll
    for (int tile = 0; tile < kOwnTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Shape::kRows / 2; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2, column = first_column + i / 2 % 2 * 8;
        if (row < rows) *SumAt<Shape>(row, tile, column) = sums[tile][i / 4][i % 4];
      }
    }
  }

  // All threads call this, the consumers once they have stored their partial sums.
  template <class Shape>
  __device__ __forceinline__ void Finish(const Layout& layout, const BlockWork& work,
                                         bool poisoned) const {
    if (layout.splits.value > 1) {
      ptx::ArriveInCluster();
      ptx::WaitForCluster();
    } else {
      __syncthreads();
    }
    // If the last warp helped, racecheck would report its reads, in spite of the barrier above.
    if (WarpIndex() < kConsumerWarps) {
      ReduceSplits<Shape>(layout, work, poisoned);
    }
    if (layout.splits.value > 1) {  // The others may still be reading this block's sums.
      ptx::ArriveInClusterRelaxed();
      ptx::WaitForCluster();
    }
  }

 private:
  template <class Shape>
  __device__ __forceinline__ void ReduceSplits(const Layout& layout, const BlockWork& work,
                                               bool poisoned) const {
    const int splits = layout.splits.value;
    const bool is_wide = IsWide<Shape>(layout);
    const int row_quads = kTileQuads << is_wide;
#pragma unroll 1
    for (int item = work.split * kConsumers + threadIdx.x; item < rows * row_quads;
         item += splits * kConsumers) {
      const int row = item / kTileQuads >> is_wide, within = (item - row * row_quads) * kQuad;
      const int column = work.first_column + within;
      if (within >= layout.block_columns || column >= width) continue;
      const T* const bias = epilogue.BiasOf(row);
      const auto finished = [&](int tile) {
        Packet<float, kQuad> quad = Total(SumAt<Shape>(row, tile, within), splits);
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          const int own = min(column + i, width - 1) + tile * width;
          quad.values[i] = epilogue.Finish(bias, own, poisoned ? NAN : quad[i]);
        }
        return quad;
      };
      Packet<float, kQuad> quad = finished(0);
      if (Shape::kTiles == 2 && !is_wide) {
        const Packet<float, kQuad> up = finished(1);
#pragma unroll
        for (int i = 0; i < kQuad; ++i)
          quad.values[i] = Gated<T>(activation, Rounded<T>(quad[i]), Rounded<T>(up[i]));
      }
      epilogue.out_is_float32 ? Store<float>(row, column, quad) : Store<T>(row, column, quad);
    }
  }

  template <class Shape>
  static __device__ __forceinline__ bool IsWide(const Layout& layout) {
    return Shape::kTiles == 2 && layout.block_columns > kTileColumns;
  }

  template <class Shape>
  static __device__ __forceinline__ float* SumAt(int row, int tile, int column) {
    return reinterpret_cast<float*>(ptx::SwizzledShared()) + row * SumsRowFloats(Shape::kTiles) +
           tile * kTileColumns + column;
  }

  static __device__ __forceinline__ Packet<float, kQuad> Total(const float* own, int splits) {
    if (splits == 1) return Packet<float, kQuad>::Load(own);
    float4 parts[kMaxSplits] = {};
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      if (split < splits) parts[split] = ptx::LoadFromBlock(ptx::SharedAddress(own), split);
    }
    Packet<float, kQuad> total = {};
#pragma unroll
    for (const float4& part : parts) {
      total = {{total[0] + part.x, total[1] + part.y, total[2] + part.z, total[3] + part.w}};
    }
    return total;
  }

  template <class Out>
  __device__ __forceinline__ void Store(int row, int column,
                                        const Packet<float, kQuad>& quad) const {
    Out* const target = reinterpret_cast<Out*>(out[row]) + column;
    Packet<Out, kQuad> rounded;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) rounded.Set(i, quad[i]);
    if (quads_are_aligned) return rounded.Store(target);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (column + i < width) target[i] = rounded.values[i];
    }
  }
};

}  // namespace infiniops::cuda::gemm::hopper
