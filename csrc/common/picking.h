// What the CPU and CUDA kernels of `pick_tokens` have in common. It follows
// infiniops_jax/ops/_pick.py, and a row with none of the further options draws what `sample` does.
//
// No kernel writes logits. Whoever reads some applies the row's mask, biases and penalties to them.
#pragma once

#include "common/sampling.h"
#include "ops/pick_tokens.h"

namespace infiniops {

// What one row's options do to its logits, in vLLM's order. A part that is off costs nothing.
struct Adjustments {
  uint32_t vocabulary;
  const uint32_t* mask;
  const LogitBias* biases;
  int32_t bias_count, position;
  int32_t* counts;
  float repetition, presence, frequency;

  INFINIOPS_HOST_DEVICE Adjustments OnlyMask() const { return {vocabulary, mask}; }

  INFINIOPS_HOST_DEVICE bool has_more_than_mask() const { return bias_count || counts; }

  // `logits` are those of the tokens from `start` on.
  template <int kCount>
  INFINIOPS_HOST_DEVICE void Apply(float (&logits)[kCount], uint32_t start) const {
    if (mask) Mask(logits, start);
    if (bias_count) AddBiases(logits, start);
    if (counts) Penalise(logits, start);
  }

  // NaN and +inf stay, so that a mask never hides an overflow.
  template <int kCount>
  INFINIOPS_HOST_DEVICE void Mask(float (&logits)[kCount], uint32_t start) const {
    constexpr int kRun = kCount < 32 ? kCount : 32;  // `start` is a multiple of it.
    for (int first = 0; first < kCount && start + first < vocabulary; first += kRun) {
      const uint32_t bits = mask[(start + first) / 32] >> (start + first) % 32;
      for (int i = 0; i < kRun; ++i) {
        if (!(bits >> i & 1) && logits[first + i] < INFINITY) logits[first + i] = -INFINITY;
      }
    }
  }

  template <int kCount>
  INFINIOPS_HOST_DEVICE void AddBiases(float (&logits)[kCount], uint32_t start) const {
    int next = 0;
    for (int end = bias_count; next < end;) {
      const int middle = next + (end - next) / 2;
      if (biases[middle].token < static_cast<int32_t>(start)) {
        next = middle + 1;
      } else {
        end = middle;
      }
    }
    for (; next < bias_count && biases[next].token - start < kCount; ++next) {
      const LogitBias bias = biases[next];
      if (position >= bias.end || !InRange(bias.token, vocabulary)) continue;
      for (int i = 0; i < kCount; ++i) {  // A GPU cannot index its registers.
        if (start + i == static_cast<uint32_t>(bias.token)) logits[i] += bias.value;
      }
    }
  }

  template <int kCount>
  INFINIOPS_HOST_DEVICE void Penalise(float (&logits)[kCount], uint32_t start) const {
    int32_t seen[kCount];
    for (int i = 0; i < kCount; ++i) seen[i] = start + i < vocabulary ? counts[start + i] : 0;
    for (int i = 0; i < kCount; ++i) {
      if (seen[i] <= 0) continue;
      const float logit = logits[i];
      const float scaled = logit > 0 ? fminf(logit / repetition, FLT_MAX) : logit * repetition;
      logits[i] = seen[i] > 1 ? fmaf(-frequency, seen[i] >> 1, scaled) - presence : scaled;
    }
  }
};

// The operands of `pick_tokens`, as kernels take them.
struct PickRows {
  // Rows that may be any distance apart. An absent operand has none.
  template <class T>
  struct Matrix {
    T* data;
    int64_t rows, stride;

    static Matrix Of(const Tensor& tensor) {
      return {tensor.as<T>(), tensor.shape[0], tensor.strides[0]};
    }

    INFINIOPS_HOST_DEVICE T* operator[](int64_t row) const {
      return InRange(row, rows) ? data + row * stride : nullptr;
    }
  };

  Matrix<int32_t> token_ids, counts;
  Matrix<float> logprobs;
  Matrix<const float> logits;
  Matrix<const int32_t> options, given_ids, biases;
  Matrix<const uint32_t> masks;
  int vocabulary;
  bool processed;

  static PickRows Of(const PickTokens& op) {
    using Ints = Matrix<const int32_t>;
    return {Matrix<int32_t>::Of(op.token_ids),
            Matrix<int32_t>::Of(op.counts),
            Matrix<float>::Of(op.logprobs),
            Matrix<const float>::Of(op.logits),
            Ints::Of(op.options),
            Ints::Of(op.given_ids),
            Ints::Of(op.biases),
            Matrix<const uint32_t>::Of(op.masks),
            static_cast<int>(op.vocabulary()),
            op.processed};
  }

  INFINIOPS_HOST_DEVICE const PickOptions& Options(int64_t row) const {
    return *reinterpret_cast<const PickOptions*>(options[row]);
  }

  INFINIOPS_HOST_DEVICE Adjustments AdjustmentsOf(int64_t row) const {
    const PickOptions& own = Options(row);
    const bool has_biases = own.first_bias >= 0 && own.bias_count > 0 &&
                            int64_t{own.first_bias} + own.bias_count <= biases.rows;
    return {static_cast<uint32_t>(vocabulary),
            masks[own.mask_row],
            reinterpret_cast<const LogitBias*>(biases[own.first_bias]),
            has_biases ? own.bias_count : 0,
            own.position,
            counts[own.counts_row],
            own.repetition_penalty,
            own.presence_penalty,
            own.frequency_penalty};
  }

  // A greedy row keeps its scale.
  INFINIOPS_HOST_DEVICE float ScaleOf(int64_t row) const {
    const float temperature = Options(row).temperature;
    return temperature >= FLT_MIN ? SampleOptions::Scale(temperature) : 1;
  }
};

// The tokens at or above a cutoff, and their mass.
struct KeptTokens {
  SortKey cutoff;
  float mass;
};

// The tokens that top-p keeps of `kept`, which a draw by rejection never finds. It bisects until
// only one token can lie between the bounds. `drawn` is among them.
template <class LogitsRow>
INFINIOPS_HOST_DEVICE KeptTokens Nucleus(LogitsRow& row, KeptTokens kept, float top_p,
                                         SortKey drawn) {
  const float limit = top_p * kept.mass;
  SortKey high = drawn;
  float above = 0;
  while (kept.cutoff < high &&
         kept.mass - above >= 1.5f * expf((ValueOf(kept.cutoff) - ValueOf(row.best)) * row.scale)) {
    const SortKey middle = high - (high - kept.cutoff) / 2;
    const float mass = row.DrawChunk(middle, {}).mass;
    if (mass >= limit) {
      kept = {middle, mass};
    } else {
      high = middle - 1;
      above = mass;
    }
  }
  return kept;
}

// Picks and reports the token of row `index`. `raw` has only its mask, at temperature 1, and
// `adjusted` has all its options. Beyond what `DrawKept` asks, a `LogitsRow` has:
//   scale                  1 / temperature.
//   SortKeyAt(token)       that token's sort key.
//   ForEachBest(k, body)   calls `body(place, sort_key)` once for each of its k best tokens.
//   Once(body)             calls `body()` once, when all reads so far are done.
template <class LogitsRow>
INFINIOPS_HOST_DEVICE void Pick(const PickRows& rows, int64_t index, LogitsRow& raw,
                                LogitsRow& adjusted) {
  const PickOptions& own = rows.Options(index);
  const int32_t* given = rows.given_ids[index];
  int32_t* token_ids = rows.token_ids[index];
  float* logprobs = rows.logprobs[index];
  raw.Once([&] {
    for (int i = 0; i <= PickTokens::kMaxTop; ++i) token_ids[i] = 0, logprobs[i] = -INFINITY;
  });
  // A row whose options leave no token keeps that -inf.
  const float largest = ValueOf(raw.best);
  if (!(largest < INFINITY) || (largest == -INFINITY && !rows.masks[own.mask_row]) ||
      (given && !InRange(*given, rows.vocabulary))) {
    return raw.Once([&] { logprobs[0] = NAN; });
  }
  if (!(fabsf(ValueOf(adjusted.best)) <= FLT_MAX)) return;

  const SampleOptions options{own.seed.FoldIn(own.position), own.temperature, own.top_k, own.top_p};
  SortKey token = adjusted.best;
  KeptTokens kept{LowestCutoff()};
  if (given) {
    token = adjusted.SortKeyAt(*given);
  } else if (!options.greedy()) {
    kept.cutoff = CutoffOfTopK(adjusted, options);
    if (own.min_p > 0 && own.min_p <= 1) {
      const float least = fmaf(logf(own.min_p), 1 / adjusted.scale, ValueOf(adjusted.best));
      if (const SortKey cutoff = SortKeyOf(least, UINT32_MAX); cutoff > kept.cutoff)
        kept.cutoff = cutoff;
    }
    token = DrawKept(adjusted, options, kept.cutoff);
  } else if (own.temperature >= FLT_MIN) {
    kept.cutoff = token;
  }

  if (rows.processed) {
    kept.mass = adjusted.DrawChunk(kept.cutoff, {}).mass;
    if (!given && !options.greedy() && own.top_p < 1)
      kept = Nucleus(adjusted, kept, own.top_p, token);
  } else {
    kept = {LowestCutoff(), raw.RawMass()};
  }
  const LogitsRow shown = rows.processed ? adjusted : raw;
  const float log_mass = logf(kept.mass);
  // Clients test for a greedy token with `==`, so both of its places get the same bits.
  const auto report = [&](int place, SortKey key) {
    const float logprob = fmaf(ValueOf(key) - ValueOf(shown.best), shown.scale, -log_mass);
    token_ids[place] = IndexOf(key);
    logprobs[place] = key >= kept.cutoff ? logprob : -INFINITY;
  };
  const int most = rows.vocabulary < PickTokens::kMaxTop ? rows.vocabulary : PickTokens::kMaxTop;
  if (own.top_count > 0) {
    shown.ForEachBest(own.top_count < most ? own.top_count : most,
                      [&](int place, SortKey key) { report(1 + place, key); });
  }
  raw.Once([&] {
    report(0, shown.SortKeyAt(IndexOf(token)));
    if (int32_t* counts = rows.counts[own.counts_row]; counts && !given)
      counts[IndexOf(token)] += 2;
  });
}

}  // namespace infiniops
