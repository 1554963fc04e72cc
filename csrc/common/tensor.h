// Strided views of buffers that someone else owns. Strides count elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <ostream>
#include <utility>

#include "common/dtype.h"
#include "common/indexing.h"

namespace infiniops {

// Operands have at most kMaxOperandRank axes. Views may split one of them in two.
constexpr int kMaxOperandRank = 8;
constexpr int kMaxRank = kMaxOperandRank + 1;

// The sizes of a tensor's axes.
struct Shape {
  int rank = 0;
  int64_t sizes[kMaxRank] = {};

  Shape() = default;
  Shape(std::initializer_list<int64_t> list) {
    for (int64_t size : list) sizes[rank++] = size;
  }

  // Negative axes count from the end.
  int64_t operator[](int axis) const { return sizes[axis < 0 ? axis + rank : axis]; }

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= sizes[axis];
    return product;
  }

  Shape DropLast(int axes = 1) const {
    Shape shorter = *this;
    shorter.rank -= axes;
    return shorter;
  }

  Shape Append(int64_t size) const {
    Shape longer = *this;
    longer.sizes[longer.rank++] = size;
    return longer;
  }

  bool operator==(const Shape& other) const {
    return rank == other.rank && std::equal(sizes, sizes + rank, other.sizes);
  }
  bool operator!=(const Shape& other) const { return !(*this == other); }
};

inline std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '[';
  for (int axis = 0; axis < shape.rank; ++axis) text << (axis ? ", " : "") << shape[axis];
  return text << ']';
}

// A tensor seen as a flat list of rows, numbered over its leading axes. Axes that are evenly spaced
// are merged, so finding a row of a dense tensor takes no division.
template <class T>
struct Rows {
  T* data = nullptr;
  int levels = 1;  // Innermost first.
  int64_t sizes[kMaxOperandRank] = {1};
  int64_t strides[kMaxOperandRank] = {0};

  INFINIOPS_HOST_DEVICE T* operator[](int64_t row) const {
    int64_t offset = 0;
    int level = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; level + 1 < levels; ++level) {
      offset += row % sizes[level] * strides[level];
      row /= sizes[level];
    }
    return data + offset + row * strides[level];
  }
};

// The range of addresses that a tensor covers, from its first byte to past its last.
struct Extent {
  uintptr_t begin = 0, end = 0;

  bool Overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
};

// A strided view of an operand.
struct Tensor {
  bool present = false;  // False for an optional operand that was left out.
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  int64_t strides[kMaxRank] = {};

  static Tensor Dense(void* data, DType dtype, const Shape& shape) {
    Tensor tensor{true, data, dtype, shape};
    int64_t stride = 1;
    for (int axis = shape.rank - 1; axis >= 0; --axis) {
      tensor.strides[axis] = stride;
      stride *= shape[axis];
    }
    return tensor;
  }

  int rank() const { return shape.rank; }
  int64_t stride(int axis) const { return strides[axis < 0 ? axis + rank() : axis]; }
  bool empty() const { return shape.count() == 0; }

  bool IsDense() const {
    return std::equal(strides, strides + rank(), Dense(data, dtype, shape).strides);
  }

  Extent extent() const {
    if (!present || empty()) return {};
    int64_t last = 0;
    for (int axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
    const auto begin = reinterpret_cast<uintptr_t>(data);
    return {begin, begin + (last + 1) * SizeOf(dtype)};
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  // Rows over all but the last `inner_axes` axes. `T` may be wider or narrower than an element,
  // if it divides every stride.
  template <class T>
  Rows<T> rows(int inner_axes = 1) const {
    Rows<T> rows{as<T>()};
    for (int axis = rank() - inner_axes - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      const int64_t step = strides[axis] * SizeOf(dtype) / static_cast<int64_t>(sizeof(T));
      const int top = rows.levels - 1;
      if (rows.sizes[top] == 1) {
        rows.sizes[top] = shape[axis];
        rows.strides[top] = step;
      } else if (step == rows.sizes[top] * rows.strides[top]) {
        rows.sizes[top] *= shape[axis];
      } else {
        rows.sizes[rows.levels] = shape[axis];
        rows.strides[rows.levels++] = step;
      }
    }
    return rows;
  }

  // Whether every row starts and ends on a multiple of `bytes`. An absent tensor's do.
  bool RowsAlignedTo(int bytes) const {
    if (!present) return true;
    int64_t bits = reinterpret_cast<intptr_t>(data) | shape[-1] * SizeOf(dtype);
    for (int axis = 0; axis + 1 < rank(); ++axis) {
      if (shape[axis] > 1) bits |= strides[axis] * SizeOf(dtype);
    }
    return bits % bytes == 0;
  }

  // `size` entries of the last axis, from `start` on.
  Tensor SliceLast(int64_t start, int64_t size) const {
    Tensor slice = *this;
    slice.data = as<char>() + start * stride(-1) * SizeOf(dtype);
    slice.shape.sizes[rank() - 1] = size;
    return slice;
  }

  // [..., n * size] as [..., n, size].
  Tensor SplitLast(int64_t size) const {
    Tensor split = *this;
    split.shape = shape.DropLast().Append(shape[-1] / size).Append(size);
    split.strides[rank() - 1] = size * stride(-1);
    split.strides[rank()] = stride(-1);
    return split;
  }

  // [...] as [..., 1].
  Tensor AppendAxis() const {
    Tensor longer = *this;
    longer.shape = shape.Append(1);
    longer.strides[rank()] = 1;
    return longer;
  }

  Tensor SwapLastTwo() const {
    Tensor swapped = *this;
    std::swap(swapped.shape.sizes[rank() - 2], swapped.shape.sizes[rank() - 1]);
    std::swap(swapped.strides[rank() - 2], swapped.strides[rank() - 1]);
    return swapped;
  }

  // Repeated axes get stride 0. The shapes must have passed ExpectBroadcastable.
  Tensor BroadcastTo(const Shape& target) const {
    Tensor wide{present, data, dtype, target};
    for (int back = 1; back <= rank(); ++back) {
      if (shape[-back] == target[-back]) wide.strides[target.rank - back] = stride(-back);
    }
    return wide;
  }
};

// Whether they are the same rows in the same order, however their leading axes group them.
inline bool SameRows(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank() == 0 || b.rank() == 0) return false;
  const Rows<char> own = a.rows<char>(), other = b.rows<char>();
  return a.shape[-1] == b.shape[-1] && (a.shape[-1] == 1 || a.stride(-1) == b.stride(-1)) &&
         std::equal(own.sizes, std::end(own.sizes), other.sizes) &&
         std::equal(own.strides, std::end(own.strides), other.strides);
}

}  // namespace infiniops
