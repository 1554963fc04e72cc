#include "providers/cpu/logits_row.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const Sample& op, const Context& context) {
  const SampleRows rows = SampleRows::Of(op);
  const int vocabulary = op.logits.shape[-1];
  return DispatchFloat(op.logits.dtype, [&](auto element) {
    const auto logits = op.logits.rows<const decltype(element)>();
    const int64_t cost = RoundUp(vocabulary, Sample::kChunk);
    return ForEach(context, op.token_ids.shape.count(), cost, [&](int64_t index) {
      const SampleOptions options = rows.Options(index);
      const sampling::LogitsRow row(logits[index], vocabulary,
                                    SampleOptions::Scale(options.temperature), NoAdjustments{});
      const SampledToken drawn = Draw(row, options);
      rows.Store(index, drawn.token, drawn.logprob);
    });
  });
}

}  // namespace infiniops::cpu
