#include <cmath>

#include "providers/flash_attn/launch.cuh"

namespace infiniops::flash_attn {
namespace {

// The library's results, and the operator's outputs that they go to.
struct CopyBackParams {
  const int32_t* kinds;
  const uint4* library_out;
  uint4* out;
  const float* library_lse;
  float* lse;  // Null, or [sequences, heads, tokens_per_sequence].
  int heads, packets_per_head, tokens_per_sequence;
  unsigned infinity_bits;
};

// A block for each token.
__device__ void MarkAndCopy(const CopyBackParams& results) {
  const int token = blockIdx.x, packets = results.heads * results.packets_per_head;
  const auto kind = static_cast<SequenceKind>(results.kinds[token]);
  const bool is_normal = kind == SequenceKind::kNormal, is_bad = kind == SequenceKind::kBad;
  const int64_t first = int64_t{token} * packets;

  if (!is_normal || results.library_out != results.out) {
    const unsigned filler = is_bad ? 0x01010101u * kNanByte : 0;
    for (int packet = threadIdx.x; packet < packets; packet += blockDim.x) {
      results.out[first + packet] = is_normal ? results.library_out[first + packet]
                                              : make_uint4(filler, filler, filler, filler);
    }
  }
  if (results.lse == nullptr) return;
  const int sequence = token / results.tokens_per_sequence;
  for (int head = threadIdx.x; head < results.heads; head += blockDim.x) {
    const int at = (sequence * results.heads + head) * results.tokens_per_sequence +
                   token % results.tokens_per_sequence;
    float lse = is_bad ? NAN : INFINITY;
    if (is_normal) {  // The library's LSE hides a NaN score, which its output shows.
      const unsigned bits = results.library_out[first + head * results.packets_per_head].x;
      lse = (bits & 0x7FFF) > results.infinity_bits ? NAN : results.library_lse[at];
    }
    results.lse[at] = lse;
  }
}

}  // namespace

Status CopyBack(const AttentionOperator& op, const Tensor& kinds, const void* out, const void* lse,
                const Context& context) {
  const int packets_per_head = op.out.shape[-1] * SizeOf(op.out.dtype) / sizeof(uint4);
  return Launch<MarkAndCopy>(
      context, kinds.shape[0],
      CopyBackParams{kinds.as<const int32_t>(), static_cast<const uint4*>(out), op.out.as<uint4>(),
                     static_cast<const float*>(lse), op.lse.as<float>(),
                     static_cast<int>(op.out.shape[-2]), packets_per_head,
                     static_cast<int>(op.out.shape[-3]),
                     op.out.dtype == DType::kFloat16 ? 0x7C00u : 0x7F80u});
}

}  // namespace infiniops::flash_attn
