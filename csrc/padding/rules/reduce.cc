// Ops that combine the elements along a dimension, where padding must not affect the result.

#include "hlo/reduce.h"

#include "hlo/linear.h"
#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

Paddeds PadReduce(Rewriting& op) {
  const auto& dims = op.Details<Dims>();
  size_t count = op.operands.size() / 2;
  Paddeds inputs(op.operands.begin(), op.operands.begin() + count);
  AlignAll(inputs);
  Values operands = ValuesOf(op.operands);
  for (size_t i = 0; i < count; ++i) operands[i] = Masked(inputs[i], dims, operands[count + i]);
  return op.Repeat(operands, PickAxes(inputs[0].layout, OtherDims(dims, operands[0].rank())));
}

Paddeds PadDot(Rewriting& op) {
  Padded &a = op.operands[0], &b = op.operands[1];
  const auto& [a_dims, b_dims] = op.Details<std::pair<DotDims, DotDims>>();
  Dims a_paired = Join(a_dims.batch, a_dims.contracting);
  Dims b_paired = Join(b_dims.batch, b_dims.contracting);
  for (size_t i = 0; i < a_paired.size(); ++i) Align(a, a_paired[i], b, b_paired[i]);
  Layout layout =
      JoinAxes(PickAxes(a.layout, Join(a_dims.batch, OtherDims(a_paired, a.value.rank()))),
               PickAxes(b.layout, OtherDims(b_paired, b.value.rank())));
  // Mask both operands, because zero times NaN is NaN.
  Value zero = Constant(0, a.value.dtype());
  return op.Repeat({Masked(a, a_dims.contracting, zero), Masked(b, b_dims.contracting, zero)},
                   layout);
}

// An extra operand marks the slots that hold elements, so that the padding sorts last.
Paddeds PadSort(Rewriting& op) {
  auto dim = op.Details<int64_t>();
  for (Padded& operand : op.operands) operand = Compacted(operand, dim);
  AlignAll(op.operands);
  const Layout& layout = op.operands[0].layout;
  Values operands = ValuesOf(op.operands);
  if (!layout[dim].is_dynamic()) return op.Repeat(operands, layout);

  operands.push_back(BroadcastInDim(IsFilled(layout[dim]), Bounds(layout), {dim}));
  Values sorted = SortBy(operands, dim, [&](const Values& pairs) -> Values {
    const Value &first_is_filled = pairs.end()[-2], &second_is_filled = pairs.back();
    Value before = op.bodies[0]({pairs.begin(), pairs.end() - 2})[0];
    return {first_is_filled & (before | ~second_is_filled)};
  });
  sorted.pop_back();
  return InLayout(sorted, layout);
}

// The padding is set to the lowest value. Ties go to the earlier slot, so it loses even to an
// element with that value.
Paddeds PadTopK(Rewriting& op) {
  int64_t last = op.operands[0].value.rank() - 1;
  Padded x = Compacted(op.operands[0], last);
  Layout layout = x.layout;
  layout[last] = op.wanted[last].Compacted();
  int64_t k = layout[last].bound();
  if (x.value.size(last) < k) x = Arranged(x, last, Axis::Dynamic(x.layout[last].size(), k));
  return InLayout(TopK(Masked(x, {last}, Lowest(x.value.dtype())), k), layout);
}

const Rules kRules = {
    {"stablehlo.reduce", PadReduce},
    {"stablehlo.dot_general", PadDot},
    {"stablehlo.sort", PadSort},
    {"chlo.top_k", PadTopK},
};

}  // namespace
}  // namespace torch_tpu::padding
