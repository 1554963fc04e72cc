// Reads the attribute `views` of a run, and checks that each lies within its buffer.
//
// A view is these numbers: its buffer, counting the call's arguments and then its results; its
// DType; its offset in bytes; its rank; its sizes; and its strides.
#pragma once

#include "ffi/buffers.h"

namespace infiniops::ffi {

class ViewReader {
 public:
  ViewReader(const Operands& buffers, xla::Span<const int64_t> numbers)
      : buffers_(buffers), numbers_(numbers) {}

  Status Read(int64_t count, bool written, std::vector<Tensor>& views) {
    for (int64_t index = 0; index < count; ++index) {
      INFINIOPS_TRY(Read(written, views.emplace_back()));
    }
    return {};
  }

 private:
  int64_t Next() { return next_ < numbers_.size() ? numbers_[next_++] : -1; }

  Status Read(bool written, Tensor& view) {
    const int64_t index = Next(), dtype = Next(), offset = Next(), rank = Next();
    const int64_t arguments = buffers_.arguments.size(), first = written ? arguments : 0;
    const int64_t end = arguments + buffers_.results.size();
    if (index < first || index >= end) {
      return InvalidArgument("a view's buffer must be from ", first, " to ", end - 1, ", got ",
                             index);
    }
    if (!InRange(dtype, static_cast<int>(DType::kBytes8) + 1) ||
        !InRange(rank, kMaxOperandRank + 1)) {
      return InvalidArgument("a view must have a dtype and at most ", kMaxOperandRank,
                             " axes, got ", dtype, " and ", rank);
    }
    const Tensor& buffer =
        index < arguments ? buffers_.arguments[index] : buffers_.results[index - arguments];
    view = {true, buffer.data, static_cast<DType>(dtype)};
    for (int axis = 0; axis < rank; ++axis) view.shape = view.shape.Append(Next());
    for (int axis = 0; axis < rank; ++axis) view.strides[axis] = Next();
    const int64_t bytes = buffer.shape.count() * SizeOf(buffer.dtype);
    if (!InRange(offset, bytes + 1) || offset % SizeOf(view.dtype) ||
        !Fits(view, (bytes - offset) / SizeOf(view.dtype))) {
      return InvalidArgument("a view must lie within its buffer of ", bytes, " bytes, got ",
                             view.dtype, ' ', view.shape, " at ", offset);
    }
    view.data = buffer.as<char>() + offset;
    if (view.empty()) view = Tensor::Dense(view.data, view.dtype, view.shape);
    return {};
  }

  // In floating point, where nothing overflows, and any real buffer's sizes are exact.
  static bool Fits(const Tensor& view, int64_t room) {
    constexpr double kHuge = 0x1p53;
    double count = 1, last = 0;
    for (int axis = 0; axis < view.rank(); ++axis) {
      const double size = view.shape[axis], stride = view.strides[axis];
      if (size < 0 || stride < 0 || size * stride > kHuge) return false;
      count *= std::max(size, 1.0);
      last += (size - 1) * stride;
    }
    return count < kHuge && (view.empty() || (count <= room && last < room));
  }

  const Operands& buffers_;
  xla::Span<const int64_t> numbers_;
  size_t next_ = 0;
};

}  // namespace infiniops::ffi
