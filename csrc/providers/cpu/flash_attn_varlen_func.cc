#include "providers/cpu/attention.h"

namespace infiniops::cpu {

Status Run(const FlashAttnVarlenFunc& op, const Context& context) {
  const PackedSequences packed = op.sequences();
  int tail = 0;
  while (tail < packed.batch && packed.HasSoundBounds(tail)) ++tail;
  std::vector<AttentionSequence> sequences;
  for (int index = 0; index <= tail; ++index) {
    const PackedSequences::Sequence sequence = packed.Get(index, tail);
    sequences.push_back(
        {sequence.kind, sequence.queries, sequence.keys, sequence.slots, 0, sequence.first_query});
  }
  return DispatchFloat(op.q.dtype, [&](auto element) {
    return Attention<decltype(element)>(op.out, op.q, op.k, op.v, op.layer, op.softmax_scale,
                                        {op.causal})
        .Run(sequences, context);
  });
}

}  // namespace infiniops::cpu
