// Collectives on vectors. An all-reduce is elementwise. The ranks have agreed on one layout.

#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

Axis Repeated(int64_t count, const Axis& part) { return Merged({Axis::Fixed(count), part}); }

// Returns the layout of each of `count` equal parts of a vector. If the vector's own padding does
// not lie between the parts, each part is padded at its end.
Axis PartOf(const Axis& axis, int64_t count) {
  int64_t size = axis.size() / count;
  std::optional<Layout> split = Split(axis, {count, size});
  if (split && !(*split)[0].is_dynamic()) return (*split)[1];
  return Axis::Dynamic(size, (axis.bound() + count - 1) / count);
}

Paddeds PadAllGather(Rewriting& op) {
  const Padded& x = op.operands[0];
  return op.Repeat({x.value}, Layout{Repeated(op.Details<int64_t>(), x.layout[0])});
}

Paddeds PadReduceScatter(Rewriting& op) {
  auto ranks = op.Details<int64_t>();
  Axis part = PartOf(op.operands[0].layout[0], ranks);
  return op.Repeat({Arranged(op.operands[0], 0, Repeated(ranks, part)).value}, Layout{part});
}

Paddeds PadAllToAll(Rewriting& op) {
  auto ranks = op.Details<int64_t>();
  Axis whole = Repeated(ranks, PartOf(op.operands[0].layout[0], ranks));
  return op.Repeat({Arranged(op.operands[0], 0, whole).value}, Layout{whole});
}

const Rules kRules = {
    {"stablehlo.all_gather", PadAllGather},
    {"stablehlo.reduce_scatter", PadReduceScatter},
    {"stablehlo.all_to_all", PadAllToAll},
};

}  // namespace
}  // namespace torch_tpu::padding
