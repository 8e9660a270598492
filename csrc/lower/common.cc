#include "lower/common.h"

#include <algorithm>
#include <bit>

namespace torch_tpu::lower {
namespace {

// The coordinates of every element that `index` picks along `dim`.
Values Coordinates(int64_t dim, const Value& index) {
  Values coordinates;
  for (int64_t d = 0; d < index.rank(); ++d) {
    coordinates.push_back(d == dim ? index : Iota(index.shape(), d, index.dtype()));
  }
  return coordinates;
}

// Orders the dimensions as batch, free, contracting.
Value Arrange(const Value& x, const DotDims& dims) {
  Dims free = OtherDims(Join(dims.batch, dims.contracting), x.rank());
  return Transpose(x, Join(Join(dims.batch, free), dims.contracting));
}

// A matrix product for int64, which a TPU lacks. XLA fuses the multiplication and the sum into one
// loop, and never stores the terms.
Value MultiplyAndSum(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims) {
  TPU_REQUIRE(Pick(a.shape(), a_dims.contracting) == Pick(b.shape(), b_dims.contracting));
  Value left = Arrange(a, a_dims);
  Value right = Arrange(b, b_dims);
  int64_t batch = std::ssize(a_dims.batch);
  int64_t summed = std::ssize(a_dims.contracting);
  Dims shape = Join(Leading(left.shape(), summed), Trailing(right.shape(), b.rank() - batch));
  int64_t rank = std::ssize(shape);
  Dims summed_dims = Range(rank - summed, rank);
  left = BroadcastInDim(left, shape, Join(Range(0, a.rank() - summed), summed_dims));
  right = BroadcastInDim(right, shape, Join(Range(0, batch), Range(a.rank() - summed, rank)));
  return Sum(left * right, summed_dims);
}

// Returns a finite value that is close to the elements along `dims`, if those are close to each
// other. It is the first or the last element, whichever has the smaller magnitude, so that
// subtracting a single outlier cannot cost the others their precision.
Value Pivot(const Value& x, const Dims& dims) {
  if (x.numel() == 0) return ZeroOf(x);
  Value first = x;
  Value last = x;
  for (int64_t dim : dims) {
    first = SliceDim(first, dim, 0, 1);
    last = SliceDim(last, dim, x.size(dim) - 1, x.size(dim));
  }
  Value smaller = Select(Abs(first) < Abs(last), first, last);
  return Select(Abs(smaller) < kInfinity, smaller, 0);
}

}  // namespace

Value ZeroOf(const Value& x) { return Constant(0, x.dtype()); }

Value Truth(const Value& x) { return Convert(x, DType::Bool); }

Value Terms(const Value& x) { return Widen(Convert(x, ResultType().dtype)); }

Value AtLeast1D(const Value& x) { return x.rank() == 0 ? Flatten(x) : x; }

Value Square(const Value& x) { return x * x; }

Value SquaredAbs(const Value& x) {
  return IsComplex(x) ? Square(Real(x)) + Square(Imag(x)) : x * x;
}

Value CopySign(const Value& magnitude, const Value& sign) {
  return Select(SignBit(sign), -Abs(magnitude), Abs(magnitude));
}

Value LogAddExp(const Value& a, const Value& b) {
  if (IsComplex(a)) {
    Value larger = Select(Real(a) < Real(b), b, a);
    Value smaller = Select(Real(a) < Real(b), a, b);
    return Select(Equal(Real(smaller), -kInfinity), larger, larger + Log1p(Exp(smaller - larger)));
  }
  Value sum = Maximum(a, b) + Log1p(Exp(-Abs(a - b)));
  return Select(IsInf(a) & Equal(a, b), a, sum);
}

Value Norm(const Value& x, double order, const Dims& dims) {
  if (order == 2) return Sqrt(Sum(SquaredAbs(x), dims));
  Value size = Abs(x);
  if (order == 0) return Sum(Convert(NotEqual(size, 0), size.dtype()), dims);
  if (order == 1) return Sum(size, dims);
  if (order == kInfinity) return Maximum(Max(size, dims), 0);
  if (order == -kInfinity) return Min(size, dims);
  return Pow(Sum(Pow(size, order), dims), 1 / order);
}

// The rounding error of a plain sum can exceed the whole spread of a nearly constant row, so this
// averages the differences from a pivot.
Value StableMean(const Value& x, const Dims& dims) {
  Value pivot = Pivot(x, dims);
  return pivot + Mean(x - pivot, dims, kKeepDims);
}

Dims ReducedDims(const Value& x, const std::optional<Dims>& dims) {
  if (!dims || dims->empty()) return AllDims(x);
  Dims wrapped;
  for (int64_t dim : *dims) wrapped.push_back(WrapDim(dim, x.rank()));
  std::ranges::sort(wrapped);
  TPU_REQUIRE(std::ranges::adjacent_find(wrapped) == wrapped.end());
  return x.rank() == 0 ? Dims{} : wrapped;
}

Dims Leading(const Dims& shape, int64_t count) {
  TPU_REQUIRE(count <= std::ssize(shape));
  return {shape.begin(), shape.end() - count};
}

Dims Trailing(const Dims& shape, int64_t count) {
  TPU_REQUIRE(count <= std::ssize(shape));
  return {shape.end() - count, shape.end()};
}

Dims PerDim(const Dims& numbers, int64_t count) {
  TPU_REQUIRE(numbers.size() == 1 || std::ssize(numbers) == count);
  return numbers.size() == 1 ? Dims(count, numbers[0]) : numbers;
}

Value Along(const Value& vector, int64_t dim, int64_t rank) {
  return Reshape(vector, WithSize(Dims(rank, 1), dim, vector.numel()));
}

Value SumTo(const Value& x, const Dims& shape) {
  Dims padded = Join(Dims(x.rank() - shape.size(), 1), shape);
  Dims dims;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (padded[dim] != x.size(dim)) dims.push_back(dim);
  }
  return Reshape(Sum(x, dims), shape);
}

// Counting from the nearer end makes both ends exact.
Value EvenlySpaced(const Value& start, const Value& end, int64_t steps) {
  TPU_REQUIRE(steps >= 0);
  if (steps <= 1) return BroadcastTo(start, {steps});
  Value step = (end - start) / (steps - 1);
  Value position = Iota({steps}, 0);
  return Select(position < steps / 2, start + step * Convert(position, step.dtype()),
                end - step * Convert(steps - 1 - position, step.dtype()));
}

Value SortsBefore(const Value& a, const Value& b) {
  return IsFloat(a) ? (a < b) | (IsNan(b) & ~IsNan(a)) : a < b;
}

Value InsertionPoints(const Value& sorted, const Value& values, bool right) {
  int64_t size = sorted.size(-1);
  // A binary search, which decides the bits of the answer from the highest down.
  Value count = Constant(0, IndexDType(2 * size), values.shape());
  for (uint64_t step = std::bit_floor<uint64_t>(size); step > 0; step /= 2) {
    Value more = count + step;
    Value last = sorted.rank() == 1 ? Take(sorted, 0, more - 1) : TakeAlong(sorted, -1, more - 1);
    count = Select((more <= size) & ~(right ? last > values : last >= values), more, count);
  }
  return count;
}

Value TruePositions(const Value& mask, int64_t count) {
  DType dtype = IndexDType(std::max(mask.numel(), count));
  Value ranks = Select(mask, Cumsum(Convert(mask, dtype), 0) - 1, count);
  return Scatter(Constant(-1, dtype, {count}), {0}, {ranks}, Iota(mask.shape(), 0, dtype),
                 Overwrite);
}

Value TakeAlong(const Value& x, int64_t dim, const Value& index) {
  return Gather(x, AllDims(x), Coordinates(WrapDim(dim, x.rank()), index));
}

Value PutAlong(const Value& x, int64_t dim, const Value& index, const Value& updates,
               const Combine& combine) {
  return Scatter(x, AllDims(x), Coordinates(WrapDim(dim, x.rank()), index), updates, combine);
}

Value Take(const Value& x, int64_t dim, const Value& index) {
  dim = WrapDim(dim, x.rank());
  Value taken = Gather(x, {dim}, {index});
  int64_t count = index.rank();
  return Transpose(taken, Join(Join(Range(count, count + dim), Range(0, count)),
                               Range(count + dim, taken.rank())));
}

Precision PrecisionFor(DType dtype) {
  if (dtype == DType::Float || dtype == DType::ComplexFloat) return MatmulPrecision();
  return dtype == DType::BFloat16 ? Precision::kDefault : Precision::kHighest;
}

Value Contract(const Value& a, const DotDims& a_dims, const Value& b, const DotDims& b_dims) {
  if (a.dtype() == DType::Long) return MultiplyAndSum(a, a_dims, b, b_dims);
  DType result = IsInteger(a) ? DType::Int : WideDType(a.dtype());
  Value product = Dot(a, a_dims, b, b_dims, result, PrecisionFor(a.dtype()));
  return IsInteger(a) ? Convert(product, a.dtype()) : product;
}

Value Matmul(const Value& a, const Value& b) {
  Dims batch = Range(0, a.rank() - 2);
  return Contract(a, {batch, {a.rank() - 1}}, b, {batch, {b.rank() - 2}});
}

}  // namespace torch_tpu::lower
