#include "hlo/shape.h"

#include <algorithm>

#include "hlo/elementwise.h"
#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using syntax::Array;
using syntax::Fields;
using syntax::List;

Values Prepend(Values first, const Values& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

}  // namespace

int64_t WrapDim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  TORCH_CHECK_INDEX(dim >= -rank && dim < rank, "dimension ", dim, " is out of range");
  return dim < 0 ? dim + rank : dim;
}

bool Contains(const Dims& dims, int64_t dim) { return std::ranges::find(dims, dim) != dims.end(); }

Dims OtherDims(const Dims& dims, int64_t rank) {
  Dims others = Range(0, rank);
  std::erase_if(others, [&](int64_t dim) { return Contains(dims, dim); });
  return others;
}

Dims Pick(const Dims& shape, const Dims& dims) {
  Dims picked;
  for (int64_t dim : dims) picked.push_back(shape.at(dim));
  return picked;
}

Dims Join(Dims first, const Dims& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Dims WithSize(Dims shape, int64_t dim, int64_t size) {
  shape.at(WrapDim(dim, std::ssize(shape))) = size;
  return shape;
}

Dims Inverse(const Dims& permutation) {
  Dims inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse.at(permutation[i]) = i;
  return inverse;
}

Dims StridesOf(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (int64_t i = std::ssize(shape) - 2; i >= 0; --i) strides[i] = strides[i + 1] * shape[i + 1];
  return strides;
}

Dims BroadcastShapes(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return BroadcastShapes(b, a);
  Dims shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& extent = shape[a.size() - b.size() + i];
    TORCH_CHECK(extent == b[i] || extent == 1 || b[i] == 1, List(a), " and ", List(b),
                " do not broadcast");
    if (extent == 1) extent = b[i];
  }
  return shape;
}

Value Iota(const Dims& shape, int64_t dim, DType dtype) {
  dim = WrapDim(dim, std::ssize(shape));
  return Emit("stablehlo.iota", {}, {shape, dtype},
              {Fields({{"iota_dimension", syntax::Integer(dim)}}), dim});
}

Value Reshape(const Value& x, const Dims& shape) {
  if (x.shape() == shape) return x;
  TORCH_CHECK(Product(shape) == x.numel(), "cannot reshape ", List(x.shape()), " to ", List(shape));
  return Emit("stablehlo.reshape", {x}, {shape, x.dtype()});
}

Value Flatten(const Value& x) { return Reshape(x, {x.numel()}); }

Value Unsqueeze(const Value& x, int64_t dim) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + WrapDim(dim, x.rank() + 1), 1);
  return Reshape(x, shape);
}

Value Squeeze(const Value& x, int64_t dim) {
  return Reshape(x, Pick(x.shape(), OtherDims({WrapDim(dim, x.rank())}, x.rank())));
}

Value Transpose(const Value& x, const Dims& permutation) {
  TORCH_CHECK(std::ranges::is_permutation(permutation, Range(0, x.rank())), "cannot transpose ",
              List(x.shape()), " by ", List(permutation));
  if (std::ranges::is_sorted(permutation)) return x;
  return Emit("stablehlo.transpose", {x}, {Pick(x.shape(), permutation), x.dtype()},
              {Fields({{"permutation", Array(permutation)}}), permutation});
}

Value MoveDim(const Value& x, int64_t from, int64_t to) {
  if (x.rank() == 0) return x;
  from = WrapDim(from, x.rank());
  Dims permutation = OtherDims({from}, x.rank());
  permutation.insert(permutation.begin() + WrapDim(to, x.rank()), from);
  return Transpose(x, permutation);
}

Value SwapLastDims(const Value& x) { return MoveDim(x, -1, -2); }

Value Reverse(const Value& x, const Dims& dims) {
  if (dims.empty()) return x;
  return Emit("stablehlo.reverse", {x}, x.type, {Fields({{"dimensions", Array(dims)}}), dims});
}

Value BroadcastInDim(const Value& x, const Dims& shape, const Dims& dims) {
  bool fits = std::ssize(dims) == x.rank();
  for (int64_t i = 0; fits && i < x.rank(); ++i) {
    fits = x.size(i) == 1 || x.size(i) == shape.at(dims[i]);
  }
  TORCH_CHECK(fits, "cannot broadcast ", List(x.shape()), " to ", List(shape));
  if (x.shape() == shape && std::ranges::is_sorted(dims)) return x;
  return Emit("stablehlo.broadcast_in_dim", {x}, {shape, x.dtype()},
              {Fields({{"broadcast_dimensions", Array(dims)}}), dims});
}

Value BroadcastTo(const Value& x, const Dims& shape) {
  int64_t rank = std::ssize(shape);
  return BroadcastInDim(x, shape, Range(std::max<int64_t>(rank - x.rank(), 0), rank));
}

Values Broadcast(Values values) {
  Dims shape;
  for (const Value& value : values) shape = BroadcastShapes(shape, value.shape());
  for (Value& value : values) value = BroadcastTo(value, shape);
  return values;
}

Value Slice(const Value& x, const Dims& starts, const Dims& limits, const Dims& steps) {
  Dims shape;
  for (int64_t i = 0; i < x.rank(); ++i) {
    TORCH_CHECK(
        0 <= starts.at(i) && starts[i] <= limits.at(i) && limits[i] <= x.size(i) && steps.at(i) > 0,
        "cannot slice ", List(x.shape()), " from ", List(starts), " to ", List(limits));
    shape.push_back((limits[i] - starts[i] + steps[i] - 1) / steps[i]);
  }
  if (shape == x.shape()) return x;
  return Emit("stablehlo.slice", {x}, {shape, x.dtype()},
              {Fields({{"start_indices", Array(starts)},
                       {"limit_indices", Array(limits)},
                       {"strides", Array(steps)}}),
               Placement{starts, steps}});
}

Value SliceDim(const Value& x, int64_t dim, int64_t start, int64_t limit, int64_t step) {
  return Slice(x, WithSize(Dims(x.rank(), 0), dim, start), WithSize(x.shape(), dim, limit),
               WithSize(Dims(x.rank(), 1), dim, step));
}

Value At(const Value& x, int64_t dim, int64_t index) {
  return Squeeze(SliceDim(x, dim, index, index + 1), dim);
}

Value DynamicSlice(const Value& x, const Values& starts, const Dims& sizes) {
  if (sizes == x.shape()) return x;
  return Emit("stablehlo.dynamic_slice", Prepend({x}, starts), {sizes, x.dtype()},
              {Fields({{"slice_sizes", Array(sizes)}})});
}

Value DynamicUpdateSlice(const Value& x, const Value& update, const Values& starts) {
  if (update.shape() == x.shape()) return update;
  return Emit("stablehlo.dynamic_update_slice", Prepend({x, update}, starts), x.type);
}

Value Pad(const Value& x, const Value& fill, const Dims& low, const Dims& high, Dims interior) {
  interior.resize(x.rank());
  Dims shape = x.shape();
  bool changes = false;
  for (int64_t i = 0; i < x.rank(); ++i) {
    shape[i] += low.at(i) + high.at(i) + interior[i] * std::max<int64_t>(x.size(i) - 1, 0);
    changes |= low[i] != 0 || shape[i] != x.size(i) || high[i] != 0;
  }
  if (!changes) return x;
  TORCH_CHECK(fill.type == Type({{}, x.dtype()}), "expected one ", x.dtype(), " to pad with");
  Dims steps = interior;
  for (int64_t& step : steps) ++step;
  return Emit("stablehlo.pad", {x, fill}, {shape, x.dtype()},
              {Fields({{"edge_padding_low", Array(low)},
                       {"edge_padding_high", Array(high)},
                       {"interior_padding", Array(interior)}}),
               Placement{low, steps}});
}

Value PadDim(const Value& x, const Value& fill, int64_t dim, int64_t low, int64_t high) {
  Dims zeros(x.rank(), 0);
  return Pad(x, fill, WithSize(zeros, dim, low), WithSize(zeros, dim, high));
}

Value Concat(const Values& parts, int64_t dim) {
  const Value& first = parts.at(0);
  if (parts.size() == 1) return first;
  dim = WrapDim(dim, first.rank());
  int64_t total = 0;
  for (const Value& part : parts) {
    TORCH_CHECK(part.type == Type({WithSize(first.shape(), dim, part.size(dim)), first.dtype()}),
                "cannot join ", syntax::TypeName(first.type), " and ", syntax::TypeName(part.type));
    total += part.size(dim);
  }
  return Emit("stablehlo.concatenate", parts, {WithSize(first.shape(), dim, total), first.dtype()},
              {Fields({{"dimension", syntax::Integer(dim)}}), dim});
}

Value Stack(Values parts, int64_t dim) {
  for (Value& part : parts) part = Unsqueeze(part, dim);
  return Concat(parts, dim);
}

Value Gather(const Value& x, const Dims& dims, const Values& indices) {
  Value points = Stack(Broadcast(indices), -1);
  int64_t index_rank = points.rank() - 1;
  Dims window = Pick(x.shape(), OtherDims(dims, x.rank()));
  Dims shape = Join(Pick(points.shape(), Range(0, index_rank)), window);
  if (x.numel() == 0) return Constant(0, x.dtype(), shape);

  Dims sizes = x.shape();
  for (int64_t dim : dims) sizes.at(dim) = 1;
  std::string numbers = Fields({{"offset_dims", List(Range(index_rank, std::ssize(shape)))},
                                {"collapsed_slice_dims", List(dims)},
                                {"start_index_map", List(dims)},
                                {"index_vector_dim", std::to_string(index_rank)}});
  return Emit("stablehlo.gather", {x, points}, {shape, x.dtype()},
              {Fields({{"dimension_numbers", "#stablehlo.gather<" + numbers + ">"},
                       {"slice_sizes", Array(sizes)}}),
               dims});
}

Value Scatter(const Value& x, const Dims& dims, const Values& indices, const Value& updates,
              const Combine& combine) {
  TORCH_CHECK(updates.dtype() == x.dtype(), "expected ", x.dtype(), ", got ", updates.dtype());
  Value points = Stack(Broadcast(indices), -1);
  int64_t index_rank = points.rank() - 1;
  Dims shape =
      Join(Pick(points.shape(), Range(0, index_rank)), Pick(x.shape(), OtherDims(dims, x.rank())));
  Value all_updates = BroadcastTo(updates, shape);
  if (x.numel() == 0 || all_updates.numel() == 0) return x;

  std::string numbers = Fields({{"update_window_dims", List(Range(index_rank, std::ssize(shape)))},
                                {"inserted_window_dims", List(dims)},
                                {"scatter_dims_to_operand_dims", List(dims)},
                                {"index_vector_dim", std::to_string(index_rank)}});
  return Emit(
      "stablehlo.scatter", {x, points, all_updates}, x.type,
      {Fields({{"scatter_dimension_numbers", "#stablehlo.scatter<" + numbers + ">"}}), dims},
      {CombineRegion(x.dtype(), combine)});
}

Value Overwrite(const Value& /*old*/, const Value& update) { return update; }

Region CombineRegion(DType dtype, const Combine& combine) {
  Type element{{}, dtype};
  return Function::Current().BuildRegion(
      {element, element}, [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; });
}

}  // namespace torch_tpu::hlo
