#include "common/picking.h"
#include "providers/cpu/logits_row.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const PickTokens& op, const Context& context) {
  using Row = sampling::LogitsRow<float, Adjustments>;
  const PickRows rows = PickRows::Of(op);
  return ForEach(context, op.rows(), RoundUp(rows.vocabulary, Sample::kChunk), [&](int64_t index) {
    const Adjustments all = rows.AdjustmentsOf(index);
    Row raw(rows.logits[index], rows.vocabulary, 1, all.OnlyMask());
    Row adjusted = all.has_more_than_mask() ? Row(raw.logits, rows.vocabulary, 1, all) : raw;
    adjusted.scale = rows.ScaleOf(index);
    Pick(rows, index, raw, adjusted);
  });
}

}  // namespace infiniops::cpu
