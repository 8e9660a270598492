// The LU factorization, and the solutions, inverses and determinants that follow from it.

#include "lower/common.h"
#include "lower/matrix.h"

namespace torch_tpu::lower {
namespace {

// Within a panel of this many columns, they are eliminated one by one. The rest of the matrix is
// then updated by one matrix product.
constexpr int64_t kPanelWidth = 128;

// Returns the row or column at a position that the device computes. `dim` stays, with size 1.
Value Line(const Value& a, int64_t dim, const Value& position) {
  Values starts(a.rank(), ZeroOf(position));
  starts[WrapDim(dim, a.rank())] = position;
  return DynamicSlice(a, starts, WithSize(a.shape(), dim, 1));
}

// Swaps row `row` with row `other`, which may differ between the matrices of a batch.
Value SwapRows(const Value& a, const Value& row, const Value& other) {
  Value rows = Iota(a.shape(), -2);
  Value is_other = Equal(rows, other);
  Value other_row = Sum(Select(is_other, a, 0), {a.rank() - 2}, kKeepDims);
  return Select(Equal(rows, row), other_row, Select(is_other, Line(a, -2, row), a));
}

// Returns the order of the rows after swapping row i with row swaps[i], for each i in turn.
Value RowOrder(const Value& swaps, int64_t rows) {
  Value start = Iota(Join(Leading(swaps.shape(), 1), {rows, 1}), -2);
  auto swap = [&](const Value& i, const Values& order) -> Values {
    return {SwapRows(order[0], i, Unsqueeze(Line(swaps, -1, i), -1))};
  };
  return Squeeze(For(swaps.size(-1), {start}, swap)[0], -1);
}

struct Factors {
  Value lu;
  Value swaps;  // Counted from 0, where PyTorch's pivots count from 1.

  // The position, counted from 1, of the first zero on U's diagonal, or else 0.
  Value Info() const {
    Value diagonal = Diagonal(lu);
    int64_t count = diagonal.size(-1);
    Value first =
        Min(Select(Equal(diagonal, 0), Iota(diagonal.shape(), -1), count), {lu.rank() - 2});
    return Select(first < count, first + 1, 0);
  }

  Value SwapSign() const {
    Value moved = NotEqual(swaps, Iota(swaps.shape(), -1));
    return Prod(Select(moved, Constant(-1, lu.dtype()), 1), {swaps.rank() - 1});
  }
};

Factors FactorPanel(const Value& panel) {
  Dims column_shape = WithSize(panel.shape(), -1, 1);
  Value rows = Iota(column_shape, -2);
  Value columns = Iota(panel.shape(), -1);
  Dims down = {panel.rank() - 2};
  auto eliminate = [&](const Value& j, const Values& state) -> Values {
    Value column = Line(state[0], -1, j);
    Value sizes = Select(rows >= j, Abs(Real(column)) + Abs(Imag(column)), -1);
    Value is_best = Equal(sizes, Max(sizes, down, kKeepDims)) | IsNan(sizes);
    Value best = Min(Select(is_best, rows, Highest(DType::Int)), down, kKeepDims);

    Value a = SwapRows(state[0], j, best);
    Value pivot_row = Line(a, -2, j);
    Value pivot = Line(pivot_row, -1, j);
    Value multiples = Line(a, -1, j) / Select(Equal(pivot, 0), 1, pivot);
    Value below = Select(Equal(columns, j), multiples, a - multiples * pivot_row);
    return {Select((rows > j) & (columns >= j), below, a),
            Select(Equal(Iota(state[1].shape(), -1), j), Squeeze(best, -1), state[1])};
  };
  Value swaps = Constant(0, DType::Int, Join(Leading(panel.shape(), 2), {panel.size(-1)}));
  Values done = For(panel.size(-1), {panel, swaps}, eliminate);
  return {done[0], done[1]};
}

Factors Factorize(const Value& a) {
  int64_t rows = a.size(-2);
  int64_t columns = a.size(-1);
  int64_t width = std::min({rows, columns, kPanelWidth});
  if (a.numel() == 0) {
    return {a, Constant(0, DType::Int, Join(Leading(a.shape(), 2), {std::min(rows, columns)}))};
  }
  Factors panel = FactorPanel(SliceDim(a, -1, 0, width));
  if (width == columns) return panel;

  Value right = TakeRows(SliceDim(a, -1, width, columns), RowOrder(panel.swaps, rows));
  Value corner = SliceDim(panel.lu, -2, 0, width);
  Value top = TriangularSolve(corner, {.lower = true, .unit_diagonal = true},
                              SliceDim(right, -2, 0, width));
  top = Concat({corner, top}, -1);
  if (width == rows) return {top, panel.swaps};

  Value left = SliceDim(panel.lu, -2, width, rows);
  Factors rest = Factorize(SliceDim(right, -2, width, rows) -
                           ExactMatmul(left, SliceDim(top, -1, width, columns)));
  Value bottom = Concat({TakeRows(left, RowOrder(rest.swaps, rows - width)), rest.lu}, -1);
  return {Concat({top, bottom}, -2), Concat({panel.swaps, rest.swaps + width}, -1)};
}

// Solves A x = b if `left`, and otherwise x A = b. With `adjoint`, A is replaced by its adjoint.
Value Solve(const Factors& factors, const Value& b, bool left, bool adjoint) {
  if (!left) return Adjoint(Solve(factors, Adjoint(b), true, !adjoint));
  Values pair = BroadcastBatches(factors.lu, b);
  const Value& lu = pair[0];
  Triangle lower{.lower = true, .unit_diagonal = true, .adjoint = adjoint};
  Triangle upper{.lower = false, .adjoint = adjoint};
  Value order = BroadcastTo(RowOrder(factors.swaps, lu.size(-2)), Leading(lu.shape(), 1));
  if (!adjoint) {
    return TriangularSolve(lu, upper, TriangularSolve(lu, lower, TakeRows(pair[1], order)));
  }
  Value inverse_order = Sort({order, Iota(order.shape(), -1)}, -1, std::less<>())[1];
  return TakeRows(TriangularSolve(lu, lower, TriangularSolve(lu, upper, pair[1])), inverse_order);
}

Value CheckedInfo(const Factors& factors, bool check_errors) {
  Value info = factors.Info();
  if (check_errors) CheckInfo(info, "the matrix is singular: diagonal element {} is zero");
  return info;
}

Factors FromPivots(const Value& lu, const Value& pivots) {
  TPU_REQUIRE(pivots.dtype() == DType::Int);
  CheckRange(pivots, 1, lu.size(-2), "pivot {} is not between 1 and the number of rows");
  return {lu, pivots - 1};
}

Values Unpack(const Factors& factors) {
  const Value& lu = factors.lu;
  int64_t rows = lu.size(-2);
  int64_t count = std::min(rows, lu.size(-1));
  Value order = Unsqueeze(RowOrder(factors.swaps, rows), -2);
  Value lower = LowerTriangle(SliceDim(lu, -1, 0, count));
  return {Equal(Iota({rows, 1}, 0), order), Select(Identity(lower.shape(), DType::Bool), 1, lower),
          UpperTriangle(SliceDim(lu, -2, 0, count))};
}

Values LuFactor(const Value& a, bool pivot, bool check_errors) {
  TPU_REQUIRE(pivot);
  Factors factors = Factorize(a);
  return {factors.lu, factors.swaps + 1, CheckedInfo(factors, check_errors)};
}

Values SolveSystem(const Value& a, const Value& b, bool left, bool check_errors) {
  bool is_vector = b.rank() == 1 || b.shape() == Leading(a.shape(), 1);
  Factors factors = Factorize(a);
  return {Solve(factors, is_vector ? Unsqueeze(b, -1) : b, left, false), factors.lu,
          factors.swaps + 1, CheckedInfo(factors, check_errors)};
}

Values Invert(const Value& a, bool check_errors) {
  Factors factors = Factorize(a);
  return {Solve(factors, Identity(a.shape(), a.dtype()), true, false),
          CheckedInfo(factors, check_errors)};
}

// PyTorch's CPU kernel factorizes the transpose of a real, contiguous matrix, which saves a copy
// for LAPACK. The derivatives of the determinant expect those same factors.
Factors FactorizeForDeterminant(const Value& a) {
  return Factorize(IsFirstContiguous() && !IsComplex(a) ? SwapLastDims(a) : a);
}

Values Determinant(const Value& a) {
  Factors factors = FactorizeForDeterminant(a);
  return {factors.SwapSign() * Prod(Diagonal(factors.lu), {a.rank() - 2}), factors.lu,
          factors.swaps + 1};
}

Values SignAndLogDeterminant(const Value& a) {
  Factors factors = FactorizeForDeterminant(a);
  Value diagonal = Diagonal(factors.lu);
  return {factors.SwapSign() * Prod(Sign(diagonal), {a.rank() - 2}),
          Sum(Log(Abs(diagonal)), {a.rank() - 2}), factors.lu, factors.swaps + 1};
}

const Table kOps = {
    {"linalg_lu_factor_ex", kSolvable, LuFactor},
    {"linalg_lu", kSolvable,
     [](Value a, bool pivot) {
       TPU_REQUIRE(pivot);
       return Unpack(Factorize(a));
     }},
    {"lu_unpack", kSolvable,
     [](Value lu, Value pivots, Unused /*unpack_data*/, bool unpack_pivots) {
       return Unpack(unpack_pivots ? FromPivots(lu, pivots)
                                   : Factors{lu, Constant(0, DType::Int, {0})});
     }},
    {"linalg_lu_solve", kSolvable,
     [](Value lu, Value pivots, Value b, bool left, bool adjoint) {
       return Solve(FromPivots(lu, pivots), b, left, adjoint);
     }},
    {"_linalg_solve_ex", kSolvable, SolveSystem},
    {"linalg_inv_ex", kSolvable, Invert},
    {"_linalg_det", kSolvable, Determinant},
    {"_linalg_slogdet", kSolvable, SignAndLogDeterminant},
};

}  // namespace
}  // namespace torch_tpu::lower
