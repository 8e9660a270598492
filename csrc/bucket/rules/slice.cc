// Ops that take or place a part of an array.

#include <ranges>

#include "bucket/rule.h"

namespace torch_tpu::bucket {
namespace {

Value Position(const Site& site, int64_t position) {
  return site.varies ? Given(position) : Constant(position, DType::Int);
}

// What `count` elements, `step` apart, reach over.
Axis Span(const Axis& count, int64_t step) {
  int64_t size = (count.size() - 1) * step + 1;
  return count.moves() ? Axis::Moving(size, (count.bound() - 1) * step + 1) : Axis::Fixed(size);
}

Padded Part(const Padded& whole, int64_t dim, const Value& start, const Axis& wanted,
            int64_t step) {
  Padded x = Compacted(whole, dim);
  Value span = Excerpt(x.value, dim, start, Span(wanted, step));
  x.layout[dim] = wanted.Compacted();
  return {SliceDim(span, dim, 0, span.size(dim), step), x.layout};
}

Paddeds PadSlice(Site& site) {
  const auto& [starts, steps] = site.Details<Placement>();
  Padded x = site.operands[0];
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    if (x.layout[dim].size() == site.wanted[dim].size()) continue;
    x = Part(x, dim, Position(site, starts[dim]), site.wanted[dim], steps[dim]);
  }
  return {x};
}

Value StartOf(const Site& site, size_t operand) {
  return Convert(site.operands[operand].value, DType::Int);
}

Paddeds PadDynamicSlice(Site& site) {
  Padded x = site.operands[0];
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    if (x.layout[dim].size() == site.wanted[dim].size()) continue;
    x = Part(x, dim, StartOf(site, 1 + dim), site.wanted[dim], 1);
  }
  return {x};
}

// Settles the dimensions from `dim` on. `x` has those of `part` before that.
Value Updated(const Site& site, const Value& x, const Padded& part, int64_t dim) {
  if (dim == x.rank()) return part.value;
  const Axis& axis = part.layout[dim];
  if (axis.size() == site.wanted[dim].size()) return Updated(site, x, part, dim + 1);
  Value start = StartOf(site, 2 + dim);
  return Overlaid(x, dim, start, Updated(site, Excerpt(x, dim, start, axis), part, dim + 1), axis);
}

Paddeds PadDynamicUpdateSlice(Site& site) {
  Padded &x = site.operands[0], &part = site.operands[1];
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    if (x.layout[dim].size() == part.layout[dim].size()) {
      Align(x, dim, part, dim);
    } else {
      x = Compacted(x, dim);
      part = Compacted(part, dim);
    }
  }
  return {{Updated(site, x.value, part, 0), x.layout}};
}

Paddeds PadPad(Site& site) {
  const auto& [starts, steps] = site.Details<Placement>();
  Padded x = site.operands[0];
  const Value& fill = site.operands[1].value;
  for (int64_t dim = 0; dim < x.value.rank(); ++dim) {
    Axis span = Span(x.layout[dim], steps[dim]);
    Axis wanted = site.wanted[dim].Compacted();
    if (starts[dim] == 0 && steps[dim] == 1 && span.size() == wanted.size()) continue;
    x = Compacted(x, dim);
    Dims zeros(x.value.rank(), 0);
    Value spread = Pad(x.value, fill, zeros, zeros, WithSize(zeros, dim, steps[dim] - 1));
    if (span.moves() || wanted.moves() || site.varies) {
      Value filled = BroadcastTo(fill, WithSize(spread.shape(), dim, wanted.bound()));
      x.value = Overlaid(filled, dim, Position(site, starts[dim]), spread, Given(span.size()));
    } else {
      x.value = PadDim(spread, fill, dim, starts[dim], wanted.size() - span.size() - starts[dim]);
    }
    x.layout[dim] = wanted;
  }
  return {{x.value, x.layout}};
}

// Later parts are written into the room behind the first, so a growing cache is not copied.
Paddeds PadConcatenate(Site& site) {
  auto dim = site.Details<int64_t>();
  Padded& first = site.operands[0];
  bool moves = false;
  // The first round finds the axes, and the second gives them to every part.
  for (int round = 0; round < 2; ++round) {
    for (Padded& part : site.operands) {
      for (int64_t other : OtherDims({dim}, first.value.rank())) {
        if (&part != &first) Align(first, other, part, other);
      }
      part = Compacted(part, dim);
      moves |= part.layout[dim].moves();
    }
  }
  Layout layout = first.layout;
  layout[dim] = moves ? site.wanted[dim].Compacted() : Axis::Fixed(site.wanted[dim].size());
  if (!moves) return site.Repeat(ValuesOf(site.operands), layout);

  Value joined = Resized(first.value, dim, layout[dim].bound());
  int64_t start = first.layout[dim].size();
  for (const Padded& part : site.operands | std::views::drop(1)) {
    joined = Overlaid(joined, dim, Given(start), part.value, part.layout[dim]);
    start += part.layout[dim].size();
  }
  return {{joined, layout, first.extends}};
}

Paddeds PadReverse(Site& site) {
  Padded x = site.operands[0];
  for (int64_t dim : site.Details<Dims>()) {
    x = Compacted(x, dim);
    const Axis& axis = x.layout[dim];
    x.value = Reverse(x.value, {dim});
    if (axis.moves()) x.value = Excerpt(x.value, dim, Given(axis.bound() - axis.size()), axis);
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
}  // namespace torch_tpu::bucket
