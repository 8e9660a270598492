#pragma once

#include "hlo/function.h"

// Ops that move elements without computing. A single `dim` may count from the end.
namespace torch_tpu::hlo {

// Turns a negative `dim` into a positive one. As in PyTorch, rank 0 accepts both 0 and -1.
int64_t WrapDim(int64_t dim, int64_t rank);
bool Contains(const Dims& dims, int64_t dim);
// The dimensions below `rank` that are not in `dims`.
Dims OtherDims(const Dims& dims, int64_t rank);
Dims Pick(const Dims& shape, const Dims& dims);
Dims Join(Dims first, const Dims& second);
Dims WithSize(Dims shape, int64_t dim, int64_t size);
Dims Inverse(const Dims& permutation);
// The strides of a row-major array.
Dims StridesOf(const Dims& shape);
Dims BroadcastShapes(const Dims& a, const Dims& b);

Value Iota(const Dims& shape, int64_t dim, DType dtype = DType::Int);
Value Reshape(const Value& x, const Dims& shape);
Value Flatten(const Value& x);
Value Unsqueeze(const Value& x, int64_t dim);
Value Squeeze(const Value& x, int64_t dim);
Value Transpose(const Value& x, const Dims& permutation);
Value MoveDim(const Value& x, int64_t from, int64_t to);
Value SwapLastDims(const Value& x);
Value Reverse(const Value& x, const Dims& dims);

// Dimension i of `x` becomes dimension `dims[i]` of the result.
Value BroadcastInDim(const Value& x, const Dims& shape, const Dims& dims);
Value BroadcastTo(const Value& x, const Dims& shape);
Values Broadcast(Values values);

// The details of a slice or a pad: where the elements of the smaller array lie in the larger.
struct Placement {
  Dims starts;
  Dims steps;
};

Value Slice(const Value& x, const Dims& starts, const Dims& limits, const Dims& steps);
Value SliceDim(const Value& x, int64_t dim, int64_t start, int64_t limit, int64_t step = 1);
// Returns position `index` along `dim`, without that dimension, as torch.select does.
Value At(const Value& x, int64_t dim, int64_t index);
// In DynamicSlice and DynamicUpdateSlice, the window must lie within `x`.
Value DynamicSlice(const Value& x, const Values& starts, const Dims& sizes);
Value DynamicUpdateSlice(const Value& x, const Value& update, const Values& starts);
// Negative `low` or `high` padding crops instead.
Value Pad(const Value& x, const Value& fill, const Dims& low, const Dims& high, Dims interior = {});
Value PadDim(const Value& x, const Value& fill, int64_t dim, int64_t low, int64_t high);
Value Concat(const Values& parts, int64_t dim);
Value Stack(Values parts, int64_t dim);

// `indices[i]` indexes dimension `dims[i]`, and the indices broadcast together. The result has
// their shape, followed by the dimensions that were not indexed. Bad indices are clamped.
Value Gather(const Value& x, const Dims& dims, const Values& indices);

using Combine = std::function<Value(const Value&, const Value&)>;
// The inverse of Gather: stores `combine(old, update)`. Updates at bad indices are dropped.
Value Scatter(const Value& x, const Dims& dims, const Values& indices, const Value& updates,
              const Combine& combine);
Value Overwrite(const Value& old, const Value& update);
Region CombineRegion(DType dtype, const Combine& combine);

}  // namespace torch_tpu::hlo
