#include "providers/flash_attn/torch_bridge.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <stdexcept>

namespace infiniops::flash_attn {
namespace {

at::Device CurrentDevice() { return {at::kCUDA, c10::cuda::current_device()}; }

at::IntArrayRef Axes(const int64_t* values, int rank) { return {values, values + rank}; }

at::ScalarType ToTorch(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return at::kFloat;
    case DType::kFloat16:
      return at::kHalf;
    case DType::kBFloat16:
      return at::kBFloat16;
    case DType::kInt32:
      return at::kInt;
    default:
      throw std::invalid_argument(Concatenate("it takes no ", dtype));
  }
}

// A bump allocator for index arrays. An allocation costs the host over a microsecond, so one serves
// all the arrays of most calls.
class IndexArena {
 public:
  Tensor Take(const Shape& shape) {
    constexpr int64_t kMinBlock = 16384;
    if (blocks_.empty() || shape.count() > left_) {
      left_ = std::max(shape.count(), kMinBlock);
      blocks_.push_back(c10::cuda::CUDACachingAllocator::get()->allocate(left_ * sizeof(int32_t)));
    }
    left_ -= shape.count();
    return Tensor::Dense(static_cast<int32_t*>(blocks_.back().get()) + left_, DType::kInt32, shape);
  }

 private:
  std::vector<c10::DataPtr> blocks_;
  int64_t left_ = 0;
};

}  // namespace

Status OnTorchStream(cudaStream_t stream, const std::function<Status(const Context&)>& body) try {
  const at::Device device = CurrentDevice();  // XLA has made its own the current one.
  // Torch sets its allocator up with its first tensor.
  [[maybe_unused]] static const bool is_set_up = at::empty({0}, device).defined();
  // Torch reuses a freed block only on the stream that it was made on, so tensors may be dropped
  // while kernels still use them.
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromExternal(stream, device.index()));
  const c10::InferenceMode no_autograd;

  IndexArena arena;
  Context context;
  context.stream = c10::cuda::getCurrentCUDAStream().stream();
  INFINIOPS_TRY(cuda::CurrentDevice(context.device));
  context.new_indices = [&](const Shape& shape) { return arena.Take(shape); };
  return body(context);
} catch (const c10::OutOfMemoryError& error) {
  return {Status::Code::kResourceExhausted,
          Concatenate("torch has too little memory beside XLA's. Before JAX starts, lower "
                      "XLA_PYTHON_CLIENT_MEM_FRACTION (0.75 by default), or set "
                      "XLA_PYTHON_CLIENT_PREALLOCATE=false.\n",
                      error.what_without_backtrace())};
} catch (const c10::Error& error) {
  return Internal("flash-attn failed: ", error.what_without_backtrace());
} catch (const std::exception& error) {
  return Internal("flash-attn failed: ", error.what());
} catch (...) {
  return Internal("flash-attn failed with an exception of an unknown type");
}

at::Tensor Wrap(const Tensor& tensor) {
  const at::Device device = CurrentDevice();
  return at::for_blob(tensor.data, Axes(tensor.shape.sizes, tensor.rank()))
      .strides(Axes(tensor.strides, tensor.rank()))
      .options(at::TensorOptions(device).dtype(ToTorch(tensor.dtype)))
      .target_device(device)
      .make_tensor();
}

Status CopyBack(const AttentionOperator& op, const Tensor& kinds, const Results& for_out,
                const Results& for_lse, const Context& context) {
  if (for_out.empty()) return CopyBack(op, kinds, nullptr, nullptr, context);
  const at::Tensor& given = for_out.at(0);
  const at::Tensor out = given.data_ptr() == op.out.data ? given : given.contiguous();
  const at::Tensor lse = for_lse.at(1).contiguous();
  return CopyBack(op, kinds, out.data_ptr(), lse.data_ptr(), context);
}

Status Run(const Copy& op, cudaStream_t stream) {
  return OnTorchStream(stream, [&](const Context&) {
    Wrap(op.out).copy_(Wrap(op.src));
    return Status();
  });
}

}  // namespace infiniops::flash_attn
