#pragma once

#include "lower/context.h"
#include "lower/promote.h"

// What several families of ops share. Every file in ops/ includes this one.
namespace torch_tpu::lower {

// Adapts a two-operand function of hlo/ to a table row.
template <Value (*kFunction)(const Operand&, const Operand&)>
Value Both(const Value& a, const Value& b) {
  return kFunction(a, b);
}

Value ZeroOf(const Value& x);
Value Truth(const Value& x);
// What a sum or a product combines: `x` in the dtype of the result, and widened.
Value Terms(const Value& x);
Value AtLeast1D(const Value& x);
Value Square(const Value& x);
// |x|^2, which is real for complex x too.
Value SquaredAbs(const Value& x);
Value CopySign(const Value& magnitude, const Value& sign);
Value LogAddExp(const Value& a, const Value& b);
// The vector norm of any order. It is real for complex x too.
Value Norm(const Value& x, double order, const Dims& dims);

// A mean that is exact for equal elements, and all but exact for nearly equal ones. It keeps
// `dims`.
Value StableMean(const Value& x, const Dims& dims);

// Wrapped and sorted. No dimensions mean all of them, as in PyTorch's reductions.
Dims ReducedDims(const Value& x, const std::optional<Dims>& dims);
// The shape without its last `count` dimensions, and those alone.
Dims Leading(const Dims& shape, int64_t count);
Dims Trailing(const Dims& shape, int64_t count);
// Repeats a single number, as PyTorch does for the strides and paddings of windows.
Dims PerDim(const Dims& numbers, int64_t count);
// Lays a vector along dimension `dim` of a value of rank `rank`.
Value Along(const Value& vector, int64_t dim, int64_t rank);
// Undoes a broadcast by summing.
Value SumTo(const Value& x, const Dims& shape);

// Evenly spaced numbers from one scalar to another.
Value Spaced(const Value& start, const Value& end, int64_t steps);

// Whether `a` sorts before `b`, with NaN last.
Value SortsBefore(const Value& a, const Value& b);
// Where `values` belong in the rows of `sorted`, or in its only row: before any equal elements,
// or with `right` after them.
Value InsertionPoints(const Value& sorted, const Value& values, bool right);
// The first `count` positions at which a vector is true, and -1 for any that it lacks.
Value TruePositions(const Value& mask, int64_t count);

// result[..., i, ...] = x[..., index[..., i, ...], ...], and its inverse.
Value TakeAlong(const Value& x, int64_t dim, const Value& index);
Value PutAlong(const Value& x, int64_t dim, const Value& index, const Value& updates,
               const Combine& combine);
// Replaces dimension `dim` by the dimensions of `index`.
Value Take(const Value& x, int64_t dim, const Value& index);
// Accumulates 16-bit floats in float32, and leaves the result so.
Value Contract(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims);
// Over the last two dimensions; the others must be equal.
Value Matmul(const Value& a, const Value& b);
Precision PrecisionFor(DType dtype);

}  // namespace torch_tpu::lower
