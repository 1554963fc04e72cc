#include <cstring>

#include "providers/cpu/experts/row_blocks.h"

namespace infiniops::cpu {

Status Run(const GroupedMm& op, const Context& context) {
  const auto offsets = op.offs.rows<const int32_t>(0);
  std::vector<RowBlock> blocks;
  int64_t end = 0;
  for (int64_t group = 0; group < op.groups(); ++group) {
    const int64_t start = end;
    end = std::clamp<int64_t>(*offsets[group], start, op.rows());
    AppendBlocks(group, start, end - start, blocks);
  }
  INFINIOPS_TRY(MultiplyDenseBlocks(op.out, op.mat_a, op.mat_b, op.trans_b, blocks, context));
  const auto outs = op.out.rows<char>();
  return ForEach(context, op.rows() - end, op.width(), [&](int64_t row) {
    std::memset(outs[end + row], 0, op.width() * SizeOf(op.out.dtype));
  });
}

}  // namespace infiniops::cpu
