// The Q and K norms, RoPE and the cache write of a prefill step, in one pass over the heads.
//
// A warp takes some heads of one token, all from Q, from K or from V. A lane has the same packet of
// each of its heads, so it loads the angles and the norm's weight once.
#include "providers/cuda/attention/lane_rotation.cuh"
#include "providers/cuda/float8.cuh"

namespace infiniops::cuda {
namespace {

using attention::HeadKind, attention::kKeyHead, attention::kPacketChannels, attention::kQueryHead;

constexpr int kValueHead = 2;  // After the HeadKinds.
constexpr int kMaxHeadSize = kWarpSize * kPacketChannels;
constexpr int kWarps = 4;
constexpr int kLaneHeads = 4;  // With 32 warps on an SM, 64 KiB of loads are in flight.
constexpr int kBlocksPerSm = 8;

template <class T, class Cache>
struct RotaryFoldParams {
  attention::FoldedHeads<T> folded;
  SlotArray<const T> sources[3];  // Q, K and V, with a slot for each token.
  SlotArray<T> rotated[2];
  SlotArray<Cache> caches[2];  // K and V, as are the scales.
  HeadScales scales[2];
  const int32_t* slot_mapping;  // Null if there is no cache write.
  LayerIndex layer;
  int mapped_tokens, slots;
  int heads[3], first_warps[3];  // The latter among those of a token.
  Divisor token_warps;
  int warps, log2_head_lanes;
};

template <class T, class Cache>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    RotaryFoldKernel(const __grid_constant__ RotaryFoldParams<T, Cache> params) {
  using Values = Packet<T, kPacketChannels>;
  BeginKernel();
  const int warp = blockIdx.x * kWarps + WarpIndex(), lane = threadIdx.x % kWarpSize;
  if (warp >= params.warps) return;
  const int token = params.token_warps.Quotient(warp), within = params.token_warps.Remainder(warp);
  const int kind =
      (within >= params.first_warps[kKeyHead]) + (within >= params.first_warps[kValueHead]);
  const int head_lanes = 1 << params.log2_head_lanes, packet = lane & (head_lanes - 1);
  const int head_step = kWarpSize >> params.log2_head_lanes;
  const int first_head = (within - params.first_warps[kind]) * kLaneHeads * head_step +
                         (lane >> params.log2_head_lanes);
  const int end_head = packet * kPacketChannels < params.folded.head_size ? params.heads[kind] : 0;

  uint32_t words[kLaneHeads][4];
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) {
    const int head = first_head + i * head_step;
    uint4 loaded = {};
    if (head < end_head) {
      loaded = reinterpret_cast<const uint4*>(params.sources[kind].At(0, token, head))[packet];
    }
    words[i][0] = loaded.x, words[i][1] = loaded.y, words[i][2] = loaded.z, words[i][3] = loaded.w;
  }
  const bool is_cached = kind != kQueryHead && params.slot_mapping;
  const int slot = is_cached && token < params.mapped_tokens ? params.slot_mapping[token] : -1;
  const int layer = params.layer.Read();

  if (kind != kValueHead) {
    const auto head_kind = static_cast<HeadKind>(kind);
    const bool is_read = packet * kPacketChannels < params.folded.head_size;
    const attention::LaneRotation<T> rotation(
        params.folded, head_kind, params.folded.Load(head_kind, 0, token, packet, is_read), packet,
        head_lanes);
#pragma unroll
    for (auto& head_words : words) {
      rotation.Normalize(head_words);
      rotation.Rotate(head_words);
    }
  }

  if (is_cached && (!InRange(slot, params.slots) || layer == LayerIndex::kBad)) return;
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) {
    const int head = first_head + i * head_step;
    if (head >= end_head) continue;
    const auto values =
        BitCast<Values>(make_uint4(words[i][0], words[i][1], words[i][2], words[i][3]));
    if (is_cached) {
      AsStored<Cache>(values, params.scales[kind - kKeyHead][head])
          .Store(params.caches[kind - kKeyHead].At(layer, slot, head), packet);
    } else {
      values.Store(params.rotated[kind].At(0, token, head), packet);
    }
  }
}

template <class T, class Cache>
Status LaunchRotaryFold(const RotaryFold& fold, const Context& context) {
  const int64_t tokens = fold.q.shape[1];
  RotaryFoldParams<T, Cache> params = {};
  params.folded = attention::FoldedHeads<T>::Of(fold, tokens);
  params.sources[kQueryHead] = SlotArray<const T>::Of(fold.q, false);
  params.sources[kKeyHead] = SlotArray<const T>::Of(fold.k, false);
  params.rotated[kQueryHead] = SlotArray<T>::Of(fold.q_out, false);
  params.rotated[kKeyHead] = SlotArray<T>::Of(fold.k_out, false);
  params.heads[kQueryHead] = fold.q.shape[2];
  params.heads[kKeyHead] = fold.k.shape[2];
  params.layer = LayerOf({}, fold.k);
  if (const auto& write = fold.cache_write) {
    params.sources[kValueHead] = SlotArray<const T>::Of(write->value, false);
    params.heads[kValueHead] = fold.k.shape[2];
    params.caches[0] = SlotArray<Cache>::Of(write->key_cache, write->layer.present);
    params.caches[1] = SlotArray<Cache>::Of(write->value_cache, write->layer.present);
    params.scales[0] = HeadScales::Of(write->k_scale);
    params.scales[1] = HeadScales::Of(write->v_scale);
    params.slot_mapping = write->slot_mapping.template as<const int32_t>();
    params.layer = LayerOf(write->layer, write->key_cache);
    params.mapped_tokens = write->tokens();
    params.slots = write->slots();
  }
  while (kPacketChannels << params.log2_head_lanes < fold.rotary.head_size)
    ++params.log2_head_lanes;
  int token_warps = 0;
  for (int kind = kQueryHead; kind <= kValueHead; ++kind) {
    params.first_warps[kind] = token_warps;
    token_warps += CeilDiv(params.heads[kind], kLaneHeads * (kWarpSize >> params.log2_head_lanes));
  }
  params.token_warps = Divisor::Of(token_warps);
  params.warps = tokens * token_warps;
  return Launch<RotaryFoldKernel<T, Cache>>(
      context, {CeilDiv(params.warps, kWarps), dim3(kWarps * kWarpSize)}, params);
}

}  // namespace

bool Takes(const RotaryFold& fold, const Device&) {
  const int64_t most_warps = fold.q.shape[1] * (fold.q.shape[2] + 2 * fold.k.shape[2]);
  if (fold.q.dtype == DType::kFloat32 || fold.rotary.head_size > kMaxHeadSize ||
      most_warps > INT_MAX - kWarps || !attention::CanFoldHeads(fold, fold.q, fold.k) ||
      !FitWholePackets(fold.q_out, fold.k_out)) {
    return false;
  }
  const auto& write = fold.cache_write;
  if (!write) return true;
  const int stored_bytes = kPacketChannels * SizeOf(write->key_cache.dtype);
  return FitWholePackets(write->value) && write->key_cache.RowsAlignedTo(stored_bytes) &&
         write->value_cache.RowsAlignedTo(stored_bytes);
}

Status Run(const RotaryFold& fold, const Context& context) {
  const DType stored = fold.cache_write ? fold.cache_write->key_cache.dtype : fold.q.dtype;
  return DispatchHalf(fold.q.dtype, [&](auto type) {
    const auto launch = [&](auto cache) {
      return LaunchRotaryFold<typename decltype(type)::type, typename decltype(cache)::type>(
          fold, context);
    };
    return IsFloat8(stored) ? DispatchFloat8(stored, launch) : launch(type);
  });
}

}  // namespace infiniops::cuda
