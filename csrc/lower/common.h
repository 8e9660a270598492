#pragma once

#include "lower/context.h"
#include "lower/promote.h"

// Helpers that several families of ops share. Every file in ops/ includes this header.
namespace torch_tpu::lower {

// Adapts a two-operand function of hlo/ to a table row.
template <Value (*kFunction)(const Operand&, const Operand&)>
Value Both(const Value& a, const Value& b) {
  return kFunction(a, b);
}

Value ZeroOf(const Value& x);
Value Truth(const Value& x);
// Returns `x` as the terms of a sum or a product: converted to the op's result dtype, then widened.
Value Terms(const Value& x);
Value AtLeast1D(const Value& x);
Value Square(const Value& x);
// Returns |x|^2, which is real even for complex `x`.
Value SquaredAbs(const Value& x);
Value CopySign(const Value& magnitude, const Value& sign);
Value LogAddExp(const Value& a, const Value& b);
// Returns the vector norm of any order, which is real even for complex `x`.
Value Norm(const Value& x, double order, const Dims& dims);

// Returns a mean that is exact for equal elements, and almost exact for nearly equal ones. The
// result keeps `dims`, with size 1.
Value StableMean(const Value& x, const Dims& dims);

// Returns `dims` made non-negative and sorted. A missing or empty list means all dimensions, as in
// PyTorch's reductions.
Dims ReducedDims(const Value& x, const std::optional<Dims>& dims);
// Leading returns the shape without its last `count` dimensions, and Trailing only those.
Dims Leading(const Dims& shape, int64_t count);
Dims Trailing(const Dims& shape, int64_t count);
// Expands a list of one number to `count` copies, as PyTorch does for a window's strides and
// padding.
Dims PerDim(const Dims& numbers, int64_t count);
// Reshapes a vector so that it broadcasts along dimension `dim` of a value of rank `rank`.
Value Along(const Value& vector, int64_t dim, int64_t rank);
// Undoes a broadcast by summing.
Value SumTo(const Value& x, const Dims& shape);

// Returns `steps` evenly spaced numbers from the scalar `start` to `end`, as torch.linspace does.
Value EvenlySpaced(const Value& start, const Value& end, int64_t steps);

// Whether `a` sorts before `b`, with NaN last.
Value SortsBefore(const Value& a, const Value& b);
// Returns where `values` would be inserted in the rows of `sorted`, or in its only row, as
// torch.searchsorted does: before any equal elements, or after them if `right`.
Value InsertionPoints(const Value& sorted, const Value& values, bool right);
// Returns the first `count` positions at which a vector is true, padded with -1 if there are fewer.
Value TruePositions(const Value& mask, int64_t count);

// TakeAlong is torch.gather: result[..., i, ...] = x[..., index[..., i, ...], ...]. PutAlong is the
// matching scatter.
Value TakeAlong(const Value& x, int64_t dim, const Value& index);
Value PutAlong(const Value& x, int64_t dim, const Value& index, const Value& updates,
               const Combine& combine);
// Indexes dimension `dim`, which the dimensions of `index` replace in the result.
Value Take(const Value& x, int64_t dim, const Value& index);
// A general matrix product. For 16-bit floats, it accumulates in float32 and returns float32.
Value Contract(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims);
// Multiplies the matrices in the last two dimensions. The batch dimensions must be equal.
Value Matmul(const Value& a, const Value& b);
Precision PrecisionFor(DType dtype);

}  // namespace torch_tpu::lower
