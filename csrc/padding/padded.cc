#include "padding/padded.h"

#include <ranges>

namespace torch_tpu::padding {
namespace {

Value SizeOf(const Axis::Factor& factor) {
  return factor.is_dynamic ? RuntimeInt(factor.size) : Constant(factor.size, DType::Int);
}

// Returns one vector per factor, which holds each slot's index within that factor.
Values Digits(const Axis& axis) {
  Dims bounds;
  for (const Axis::Factor& factor : axis.factors()) bounds.push_back(factor.bound);
  Values digits;
  for (int64_t i = 0; i < std::ssize(bounds); ++i) digits.push_back(Flatten(Iota(bounds, i)));
  return digits;
}

Values StartsAlong(const Value& x, int64_t dim, const Value& start) {
  Values starts(x.rank(), Constant(0, DType::Int));
  starts[dim] = start;
  return starts;
}

Value WindowAlong(const Value& x, int64_t dim, const Value& start, int64_t size) {
  return DynamicSlice(x, StartsAlong(x, dim, start), WithSize(x.shape(), dim, size));
}

// Returns `bound` slots of `x` from `start` on. Slots that lie outside `x` may hold anything.
Value Shifted(const Value& x, int64_t dim, const Value& start, int64_t bound) {
  // XLA clamps a window that sticks out, which would shift its contents, so `x` needs margins.
  // Slicing the nearest window first avoids copying all of `x` to add them.
  if (x.size(dim) > bound) {
    Value nearest = Clamp(start, 0, x.size(dim) - bound);
    return Shifted(WindowAlong(x, dim, nearest, bound), dim, start - nearest, bound);
  }
  return WindowAlong(PadDim(x, Constant(0, x.dtype()), dim, bound, bound), dim, start + bound,
                     bound);
}

// Prefers the dynamic axis with more factors. It came from flattening, and will probably be split
// again.
Axis Finer(const Axis& a, const Axis& b) {
  auto rank = [](const Axis& axis) { return axis.is_dynamic() ? axis.factors().size() : 0; };
  return rank(b) > rank(a) ? b : a;
}

}  // namespace

Value RuntimeInt(int64_t number) {
  return Function::Current().AddParameter(
      {.type = {{}, DType::Int}, .known_value = Encode(number, DType::Int, Overflow::kRaise)});
}

Value Positions(const Axis& axis) {
  if (axis.is_compact()) return Iota({axis.bound()}, 0);
  Values digits = Digits(axis);
  Value positions = digits[0];
  for (size_t i = 1; i < digits.size(); ++i)
    positions = positions * SizeOf(axis.factors()[i]) + digits[i];
  return positions;
}

Value IsFilled(const Axis& axis) {
  if (axis.is_compact()) return Positions(axis) < RuntimeInt(axis.size());
  Values digits = Digits(axis);
  Value is_filled = Constant(true, DType::Bool);
  for (size_t i = 0; i < digits.size(); ++i) {
    if (axis.factors()[i].is_dynamic)
      is_filled = is_filled & (digits[i] < SizeOf(axis.factors()[i]));
  }
  return is_filled;
}

Value Slots(const Axis& axis, const Value& positions) {
  if (axis.is_compact()) return positions;
  Value rest = positions;
  Value slots = Constant(0, DType::Int);
  int64_t stride = 1;
  for (const Axis::Factor& factor : axis.factors() | std::views::drop(1) | std::views::reverse) {
    Value size = SizeOf(factor);
    slots = slots + rest % size * stride;
    rest = rest / size;
    stride *= factor.bound;
  }
  return slots + rest * stride;
}

Value Masked(const Padded& x, const Dims& dims, const Value& fill) {
  Value masked = x.value;
  for (int64_t dim : dims) {
    if (!x.layout[dim].is_dynamic()) continue;
    masked = Select(BroadcastInDim(IsFilled(x.layout[dim]), masked.shape(), {dim}), masked, fill);
  }
  return masked;
}

Padded Arranged(Padded x, int64_t dim, const Axis& axis) {
  const Axis& old = x.layout[dim];
  if (old == axis) return x;
  if (old.is_compact() && axis.is_compact()) {
    x.value = Resized(x.value, dim, axis.bound());
  } else {
    x.value = MoveDim(Gather(x.value, {dim}, {Slots(old, Positions(axis))}), 0, dim);
  }
  x.layout[dim] = axis;
  return x;
}

Padded Arranged(Padded x, const Layout& layout) {
  for (int64_t dim = 0; dim < std::ssize(layout); ++dim)
    x = Arranged(std::move(x), dim, layout[dim]);
  return x;
}

Padded Compacted(const Padded& x, int64_t dim) {
  return Arranged(x, dim, x.layout[dim].Compacted());
}

Padded Cropped(const Padded& x, int64_t dim) {
  return Arranged(x, dim, Axis::Fixed(x.layout[dim].size()));
}

void Align(Padded& a, int64_t a_dim, Padded& b, int64_t b_dim) {
  Axis axis = Finer(a.layout[a_dim], b.layout[b_dim]);
  a = Arranged(std::move(a), a_dim, axis);
  b = Arranged(std::move(b), b_dim, axis);
}

void AlignAll(std::vector<Padded>& values) {
  Layout layout = values[0].layout;
  for (const Padded& x : values) {
    for (size_t dim = 0; dim < layout.size(); ++dim)
      layout[dim] = Finer(layout[dim], x.layout[dim]);
  }
  for (Padded& x : values) x = Arranged(std::move(x), layout);
}

Value Resized(const Value& x, int64_t dim, int64_t bound) {
  if (bound <= x.size(dim)) return SliceDim(x, dim, 0, bound);
  return PadDim(x, Constant(0, x.dtype()), dim, 0, bound - x.size(dim));
}

Value SliceAt(const Value& x, int64_t dim, const Value& start, const Axis& axis) {
  return axis.is_dynamic() ? Shifted(x, dim, start, axis.bound())
                           : WindowAlong(x, dim, start, axis.size());
}

Value UpdateAt(const Value& x, int64_t dim, const Value& start, const Value& part,
               const Axis& axis) {
  if (!axis.is_dynamic()) return DynamicUpdateSlice(x, part, StartsAlong(x, dim, start));
  Value count = RuntimeInt(axis.size());
  if (axis.bound() >= x.size(dim)) return UpdateAt(x, dim, start, part, count);
  // Updating only the nearest window keeps the work in proportion to `part`.
  Value nearest = Clamp(start, 0, x.size(dim) - axis.bound());
  Value window = WindowAlong(x, dim, nearest, axis.bound());
  return DynamicUpdateSlice(x, UpdateAt(window, dim, start - nearest, part, count),
                            StartsAlong(x, dim, nearest));
}

Value UpdateAt(const Value& x, int64_t dim, const Value& start, const Value& part,
               const Value& count) {
  Value positions = Iota(x.shape(), dim) - start;
  return Select((positions >= 0) & (positions < count), Shifted(part, dim, -start, x.size(dim)), x);
}

}  // namespace torch_tpu::padding
