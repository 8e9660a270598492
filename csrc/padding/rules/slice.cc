// Ops that take or place a part of an array.

#include <ranges>

#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

Value Position(const Rewriting& op, int64_t position) {
  return op.varies ? RuntimeInt(position) : Constant(position, DType::Int);
}

// Returns the axis that `count` elements cover when they are `step` apart.
Axis Span(const Axis& count, int64_t step) {
  int64_t size = (count.size() - 1) * step + 1;
  return count.is_dynamic() ? Axis::Dynamic(size, (count.bound() - 1) * step + 1)
                            : Axis::Fixed(size);
}

Padded Part(const Padded& whole, int64_t dim, const Value& start, const Axis& wanted,
            int64_t step) {
  Padded x = Compacted(whole, dim);
  Value span = SliceAt(x.value, dim, start, Span(wanted, step));
  x.layout[dim] = wanted.Compacted();
  return {SliceDim(span, dim, 0, span.size(dim), step), x.layout};
}

// XLA has no slice or pad whose step is a runtime scalar, so those become gathers.
bool StepMayVary(const Rewriting& op, int64_t step) { return op.varies && step > 1; }

// Returns `x` with the elements of the compact dimension `dim` taken from these positions.
Value Taken(const Value& x, int64_t dim, const Value& positions) {
  return MoveDim(Gather(x, {dim}, {positions}), 0, dim);
}

Padded EveryNth(const Padded& whole, int64_t dim, int64_t start, const Axis& wanted, int64_t step) {
  Padded x = Compacted(whole, dim);
  x.layout[dim] = wanted;
  return {Taken(x.value, dim, RuntimeInt(start) + Positions(wanted) * RuntimeInt(step)), x.layout};
}

// The inverse of EveryNth, with `fill` in the gaps.
Padded SpreadOut(const Padded& part, int64_t dim, int64_t start, const Axis& wanted, int64_t step,
                 const Value& fill) {
  Padded x = Compacted(part, dim);
  Value distance = Positions(wanted) - RuntimeInt(start);
  Value runtime_step = RuntimeInt(step);
  Value source = distance / runtime_step;
  Value is_element = (distance >= 0) & Equal(distance % runtime_step, 0) &
                     (source < RuntimeInt(x.layout[dim].size()));
  Value taken = Taken(x.value, dim, source);
  x.layout[dim] = wanted;
  return {Select(BroadcastInDim(is_element, taken.shape(), {dim}), taken, fill), x.layout};
}

Paddeds PadSlice(Rewriting& op) {
  const auto& [starts, steps] = op.Details<Placement>();
  Padded x = op.operands[0];
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    if (x.layout[dim].size() == op.wanted[dim].size()) continue;
    x = StepMayVary(op, steps[dim])
            ? EveryNth(x, dim, starts[dim], op.wanted[dim], steps[dim])
            : Part(x, dim, Position(op, starts[dim]), op.wanted[dim], steps[dim]);
  }
  return {x};
}

Value StartOf(const Rewriting& op, size_t operand) {
  return Convert(op.operands[operand].value, DType::Int);
}

Paddeds PadDynamicSlice(Rewriting& op) {
  Padded x = op.operands[0];
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    if (x.layout[dim].size() == op.wanted[dim].size()) continue;
    x = Part(x, dim, StartOf(op, 1 + dim), op.wanted[dim], 1);
  }
  return {x};
}

// Returns `x` with `part` written into it, handling one dimension per call from `dim` on. `x` is
// already sliced to the extents of `part` in the dimensions before `dim`.
Value Updated(const Rewriting& op, const Value& x, const Padded& part, int64_t dim) {
  if (dim == x.rank()) return part.value;
  const Axis& axis = part.layout[dim];
  if (axis.size() == op.wanted[dim].size()) return Updated(op, x, part, dim + 1);
  Value start = StartOf(op, 2 + dim);
  return UpdateAt(x, dim, start, Updated(op, SliceAt(x, dim, start, axis), part, dim + 1), axis);
}

Paddeds PadDynamicUpdateSlice(Rewriting& op) {
  Padded &x = op.operands[0], &part = op.operands[1];
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    if (x.layout[dim].size() == part.layout[dim].size()) {
      Align(x, dim, part, dim);
    } else {
      x = Compacted(x, dim);
      part = Compacted(part, dim);
    }
  }
  return {{Updated(op, x.value, part, 0), x.layout}};
}

Paddeds PadPad(Rewriting& op) {
  const auto& [starts, steps] = op.Details<Placement>();
  Padded x = op.operands[0];
  const Value& fill = op.operands[1].value;
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    Axis span = Span(x.layout[dim], steps[dim]);
    Axis wanted = op.wanted[dim].Compacted();
    if (starts[dim] == 0 && steps[dim] == 1 && span.size() == wanted.size()) continue;
    if (StepMayVary(op, steps[dim])) {
      x = SpreadOut(x, dim, starts[dim], wanted, steps[dim], fill);
      continue;
    }
    x = Compacted(x, dim);
    Dims zeros(x.value.rank(), 0);
    Value spread = Pad(x.value, fill, zeros, zeros, WithSize(zeros, dim, steps[dim] - 1));
    if (span.is_dynamic() || wanted.is_dynamic() || op.varies) {
      Value filled = BroadcastTo(fill, WithSize(spread.shape(), dim, wanted.bound()));
      x.value = UpdateAt(filled, dim, Position(op, starts[dim]), spread, RuntimeInt(span.size()));
    } else {
      x.value = PadDim(spread, fill, dim, starts[dim], wanted.size() - span.size() - starts[dim]);
    }
    x.layout[dim] = wanted;
  }
  return {{x.value, x.layout}};
}

// Later parts are written into the padding of the first, so a growing KV cache is not copied.
Paddeds PadConcatenate(Rewriting& op) {
  auto dim = op.Details<int64_t>();
  Padded& first = op.operands[0];
  bool is_dynamic = false;
  // The first pass collects the common axes in `first`, and the second gives them to every part.
  for (int round = 0; round < 2; ++round) {
    for (Padded& part : op.operands) {
      for (int64_t other : OtherDims({dim}, first.value.rank())) {
        if (&part != &first) Align(first, other, part, other);
      }
      part = Compacted(part, dim);
      is_dynamic |= part.layout[dim].is_dynamic();
    }
  }
  Layout layout = first.layout;
  layout[dim] = is_dynamic ? op.wanted[dim].Compacted() : Axis::Fixed(op.wanted[dim].size());
  if (!is_dynamic) return op.Repeat(ValuesOf(op.operands), layout);

  Value joined = Resized(first.value, dim, layout[dim].bound());
  int64_t start = first.layout[dim].size();
  for (const Padded& part : op.operands | std::views::drop(1)) {
    joined = UpdateAt(joined, dim, RuntimeInt(start), part.value, part.layout[dim]);
    start += part.layout[dim].size();
  }
  return {{joined, layout, first.extends}};
}

Paddeds PadReverse(Rewriting& op) {
  Padded x = op.operands[0];
  for (int64_t dim : op.Details<Dims>()) {
    x = Compacted(x, dim);
    const Axis& axis = x.layout[dim];
    x.value = Reverse(x.value, {dim});
    if (axis.is_dynamic())
      x.value = SliceAt(x.value, dim, RuntimeInt(axis.bound() - axis.size()), axis);
  }
  return {{x.value, x.layout}};
}

const Rules kRules = {
    {"stablehlo.slice", PadSlice},
    {"stablehlo.dynamic_slice", PadDynamicSlice},
    {"stablehlo.dynamic_update_slice", PadDynamicUpdateSlice},
    {"stablehlo.pad", PadPad},
    {"stablehlo.concatenate", PadConcatenate},
    {"stablehlo.reverse", PadReverse},
};

}  // namespace
}  // namespace torch_tpu::padding
