// Gather and scatter. Their indices are positions in the exact array, and have to be turned into
// slots of the padded one.

#include "padding/rule.h"

namespace torch_tpu::padding {
namespace {

// Splits `points` along its last dimension, into one array of indices per indexed dimension.
Values IndicesOf(const Padded& points) {
  Value all = Cropped(points, points.value.rank() - 1).value;
  Values indices;
  for (int64_t i = 0; i < all.size(-1); ++i) indices.push_back(At(all, -1, i));
  return indices;
}

Value LastPosition(const Axis& axis, DType dtype) {
  return Convert(RuntimeInt(axis.size() - 1), dtype);
}

Value SlotsOf(const Axis& axis, const Value& index) {
  return Convert(Slots(axis, Convert(index, DType::Int)), index.dtype());
}

Paddeds PadGather(Rewriting& op) {
  const Padded &x = op.operands[0], &points = op.operands[1];
  const auto& dims = op.Details<Dims>();
  Values indices = IndicesOf(points);
  for (size_t i = 0; i < dims.size(); ++i) {
    const Axis& axis = x.layout[dims[i]];
    if (!axis.is_dynamic()) continue;
    indices[i] = SlotsOf(axis, Clamp(indices[i], 0, LastPosition(axis, indices[i].dtype())));
  }
  Layout layout = JoinAxes(PickAxes(points.layout, Range(0, points.value.rank() - 1)),
                           PickAxes(x.layout, OtherDims(dims, x.value.rank())));
  return {{Gather(x.value, dims, indices), layout}};
}

// Padding and out-of-range points get the index -1, so that the scatter drops their updates.
Paddeds PadScatter(Rewriting& op) {
  Padded &x = op.operands[0], &points = op.operands[1], &updates = op.operands[2];
  const auto& dims = op.Details<Dims>();
  Dims listed = Range(0, points.value.rank() - 1);
  for (int64_t dim : listed) Align(points, dim, updates, dim);
  int64_t next = std::ssize(listed);
  for (int64_t dim : OtherDims(dims, x.value.rank())) Align(x, dim, updates, next++);

  points.value = Masked(points, listed, Constant(-1, points.value.dtype()));
  Values indices = IndicesOf(points);
  for (size_t i = 0; i < dims.size(); ++i) {
    const Axis& axis = x.layout[dims[i]];
    if (!axis.is_dynamic()) continue;
    Value is_inside = (indices[i] >= 0) & (indices[i] <= LastPosition(axis, indices[i].dtype()));
    indices[i] = Select(is_inside, SlotsOf(axis, indices[i]), -1);
  }
  return op.Repeat({x.value, Stack(indices, -1), updates.value}, x.layout);
}

const Rules kRules = {
    {"stablehlo.gather", PadGather},
    {"stablehlo.scatter", PadScatter},
};

}  // namespace
}  // namespace torch_tpu::padding
