#include "providers/cpu/attention.h"
#include "providers/cpu/provider.h"

namespace infiniops::cpu {

Status Run(const FlashAttnVarlenFunc& op, const Context& context) {
  const PackedSequences packed = op.sequences();
  int tail = 0;
  while (tail < packed.batch && packed.HasValidBounds(tail)) ++tail;
  std::vector<AttentionSequence> sequences;
  for (int index = 0; index <= tail; ++index) {
    const PackedSequences::Bounds sequence = packed.Get(index, tail);
    sequences.push_back({sequence.kind, index, sequence.queries, sequence.keys, sequence.slots,
                         sequence.first_query});
  }
  return Attend(op, op.q, op.k, op.v, sequences, context);
}

}  // namespace infiniops::cpu
