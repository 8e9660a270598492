// Eigenvalues, singular values, least squares and the matrix exponential.

#include <numbers>

#include "lower/common.h"
#include "lower/matrix.h"

namespace torch_tpu::lower {
namespace {

constexpr int kMaxSweeps = 30;

Dims MatrixDims(const Value& a) { return {a.rank() - 2, a.rank() - 1}; }

// Returns each matrix's largest magnitude. Dividing by it keeps squares from overflowing or
// underflowing.
Value Magnitude(const Value& a) {
  Value largest = Max(Abs(a), MatrixDims(a), kKeepDims);
  CheckInfo(~(largest < kInfinity), "the matrix contains non-finite values");
  return Select(largest > 0, largest, 1);
}

Values HermitianEigen(const Value& self, const std::string& triangle) {
  Value a = LowerTriangle(triangle == "L" || triangle == "l" ? self : Adjoint(self));
  Value magnitude = Magnitude(a);
  Values found = Eigh(a / Convert(magnitude, a.dtype()), Epsilon(a.dtype()));
  return {found[1] * Squeeze(magnitude, -1), found[0]};
}

// Applies a Jacobi rotation to each row of `top` and the matching row of `bottom`, which makes
// their first `length` elements orthogonal. The third result says whether any pair needed it.
Values RotatePairs(const Value& top, const Value& bottom, int64_t length) {
  auto inner = [&](const Value& a, const Value& b) {
    return Sum(SliceDim(Conj(a) * b, -1, 0, length), {a.rank() - 1}, kKeepDims);
  };
  Value alpha = Real(inner(top, top));
  Value beta = Real(inner(bottom, bottom));
  Value gamma = inner(top, bottom);
  Value tolerance = Epsilon(top.dtype()) * Sqrt(alpha) * Sqrt(beta);
  Value turns = (Abs(gamma) > tolerance) & (tolerance > 0);
  Value zeta = (beta - alpha) / (2 * Abs(gamma));
  Value tangent = Select(turns, CopySign(1 / (Abs(zeta) + Sqrt(1 + zeta * zeta)), zeta), 0);
  Value cosine = Convert(1 / Sqrt(1 + tangent * tangent), top.dtype());
  Value sine = cosine * Convert(tangent, top.dtype()) * Sign(gamma);
  // Rounding alone keeps long rows slightly above the tolerance, which should not force a new
  // sweep.
  Value matters = turns & (Abs(gamma) > tolerance * (2 * std::sqrt(length)));
  return {cosine * top - Conj(sine) * bottom, sine * top + cosine * bottom,
          Max(matters, AllDims(matters))};
}

// Makes the rows orthogonal by one-sided Jacobi. Rows are paired as in a round-robin tournament,
// which needs only slices, and restores their original order after each sweep.
Value Orthogonalize(const Value& rows, int64_t length) {
  int64_t half = (rows.size(-2) + 1) / 2;
  auto part = [](const Value& x, int64_t from, int64_t to) { return SliceDim(x, -2, from, to); };
  auto round = [&](const Value& /*i*/, const Values& state) -> Values {
    Values next = RotatePairs(state[0], state[1], length);
    const Value &top = next[0], &bottom = next[1];
    if (half == 1) return next;
    return {Concat({part(top, 0, 1), part(bottom, 0, 1), part(top, 1, half - 1)}, -2),
            Concat({part(bottom, 1, half), part(top, half - 1, half)}, -2), state[2] | next[2]};
  };
  auto sweep = [&](const Values& state) {
    Values next = For(2 * half - 1, {state[0], state[1], Constant(false, DType::Bool)}, round);
    next.push_back(state[3] + 1);
    return next;
  };
  Value even = PadDim(rows, ZeroOf(rows), -2, 0, rows.size(-2) % 2);
  Values done = While(
      {part(even, 0, half), part(even, half, 2 * half), Constant(true, DType::Bool),
       Constant(0, DType::Int)},
      [](const Values& state) { return state[2] & (state[3] < kMaxSweeps); }, sweep);
  return part(Concat({done[0], done[1]}, -2), 0, rows.size(-2));
}

Values Svd(const Value& a, bool full_matrices) {
  int64_t rows = a.size(-2);
  int64_t columns = a.size(-1);
  if (rows < columns) {
    Values flipped = Svd(Adjoint(a), full_matrices);
    return {Adjoint(flipped[2]), flipped[1], Adjoint(flipped[0])};
  }
  Value identity = Identity(WithSize(a.shape(), -2, columns), a.dtype());
  if (a.numel() == 0) return {Identity(WithSize(a.shape(), -1, rows), a.dtype()), a, identity};

  // The rotations that make A's columns orthogonal turn the identity into V.
  Value magnitude = Magnitude(a);
  Value scaled = SwapLastDims(a / Convert(magnitude, a.dtype()));
  Value both = Orthogonalize(Concat({scaled, identity}, -1), rows);
  auto norms = [&](int64_t from, int64_t to) {
    return Norm(SliceDim(both, -1, from, to), 2, {a.rank() - 1});
  };
  // Rounding makes V's columns drift from unit length, and A's columns drift by the same factor, so
  // rescale both.
  both = both / Convert(Unsqueeze(norms(rows, rows + columns), -1), a.dtype());
  Value values = norms(0, rows);
  Values sorted = Sort({values, Iota(values.shape(), -1)}, -1, std::greater<>());
  both = TakeRows(both, sorted[1]);

  // QR normalizes A's rotated columns into U, and completes the basis where they are zero or too
  // few.
  Values packed = Householder(SwapLastDims(SliceDim(both, -1, 0, rows)));
  Value u = OrthogonalFactor(packed[0], packed[1], full_matrices ? rows : columns);
  Value signs = Select(Real(Diagonal(packed[0])) < 0, Constant(-1, a.dtype()), 1);
  return {u, sorted[0] * Squeeze(magnitude, -1),
          Unsqueeze(signs, -1) * Conj(SliceDim(both, -1, rows, rows + columns))};
}

// Solves by QR, which needs `a` to have full rank.
Value SolveWithFullRank(const Value& a, const Value& b) {
  bool is_wide = a.size(-2) < a.size(-1);
  int64_t rank = std::min(a.size(-2), a.size(-1));
  Values packed = Householder(is_wide ? Adjoint(a) : a);
  Value q = OrthogonalFactor(packed[0], packed[1], rank);
  Value r = SliceDim(packed[0], -2, 0, rank);
  CheckInfo(Equal(Diagonal(r), 0), "the matrix does not have full rank");
  auto solve = [&](const Value& right) {
    return is_wide ? ExactMatmul(q, TriangularSolve(r, {.lower = false, .adjoint = true}, right))
                   : TriangularSolve(r, {.lower = false}, ExactMatmul(Adjoint(q), right));
  };
  // One step of refinement removes the error of having formed Q.
  Value rough = solve(b);
  return rough + solve(b - ExactMatmul(a, rough));
}

// Returns the solution of least norm, the rank and the singular values.
Values SolveWithAnyRank(const Value& a, const Value& b, double cutoff) {
  Values svd = Svd(a, /*full_matrices=*/false);
  Dims last = {svd[1].rank() - 1};
  Value counts = svd[1] > cutoff * Max(svd[1], last, kKeepDims);
  Value inverses = Convert(Unsqueeze(Select(counts, 1 / svd[1], 0), -1), a.dtype());
  return {ExactMatmul(Adjoint(svd[2]), inverses * ExactMatmul(Adjoint(svd[0]), b)),
          Sum(Convert(counts, DType::Long), last), svd[1]};
}

// The driver is the name of a LAPACK routine, and decides which results are empty.
Values LeastSquares(const Value& matrix, const Value& right, std::optional<double> cutoff,
                    const std::optional<std::string>& name) {
  std::string driver = name.value_or("gelsy");
  bool gives_values = driver == "gelsd" || driver == "gelss";
  TPU_REQUIRE(gives_values || driver == "gels" || driver == "gelsy");
  bool is_vector = right.rank() == 1 || right.shape() == Leading(matrix.shape(), 1);
  Value columns = is_vector ? Unsqueeze(right, -1) : right;
  TPU_REQUIRE(matrix.rank() >= 2 && matrix.rank() == columns.rank());
  TPU_REQUIRE(matrix.dtype() == right.dtype() && matrix.size(-2) == columns.size(-2));
  Values pair = BroadcastBatches(matrix, columns);
  const Value &a = pair[0], &b = pair[1];
  int64_t height = a.size(-2);
  int64_t width = a.size(-1);

  Value none = Constant(0, c10::toRealValueType(a.dtype()), {0});
  Dims batch = Leading(a.shape(), 2);
  Values found = {Constant(0, a.dtype(), WithSize(b.shape(), -2, width)),
                  Constant(0, DType::Long, driver == "gels" ? Dims{0} : batch),
                  Constant(0, none.dtype(), Join(batch, {std::min(height, width)}))};
  if (a.numel() > 0 && driver == "gels") found[0] = SolveWithFullRank(a, b);
  if (a.numel() > 0 && driver != "gels") {
    double usual = Epsilon(a.dtype()) * static_cast<double>(std::max(height, width));
    found = SolveWithAnyRank(
        a, b, cutoff.value_or(usual) < 0 ? Epsilon(a.dtype()) : cutoff.value_or(usual));
  }

  bool has_residuals = height > width && driver != "gelsy";
  if (has_residuals && gives_values)
    has_residuals = ReadSize(Min(found[1], AllDims(found[1]))) >= width;
  return {is_vector ? Squeeze(found[0], -1) : found[0],
          has_residuals ? Sum(SquaredAbs(ExactMatmul(a, found[0]) - b), {a.rank() - 2}) : none,
          found[1], gives_values ? found[2] : none};
}

// Scaling and squaring: halves the matrix until its Taylor series converges quickly, then squares
// the sum once per halving.
Value MatrixExp(const Value& self) {
  constexpr int kTerms = 18;
  TPU_REQUIRE(self.rank() >= 2 && self.size(-1) == self.size(-2));
  if (self.numel() == 0) return self;
  Value a = Widen(self);
  Value norm = Max(Sum(Abs(a), {a.rank() - 2}, kKeepDims), MatrixDims(a), kKeepDims);
  Value halvings = Select(norm < kInfinity, Maximum(Ceil(Log(norm) / std::numbers::ln2), 0), 0);
  Value small = a * Convert(Pow(2, -halvings), a.dtype());
  Value identity = Identity(a.shape(), a.dtype());
  Values series = For(kTerms, {identity}, [&](const Value& i, const Values& sum) -> Values {
    return {identity + ExactMatmul(small, sum[0]) / Convert(kTerms - i, a.dtype())};
  });
  auto square = [](const Values& s) -> Values {
    return {Select(s[1] > 0, ExactMatmul(s[0], s[0]), s[0]), s[1] - 1};
  };
  auto is_due = [](const Values& s) { return Max(s[1] > 0, AllDims(s[1])); };
  return Convert(While({series[0], halvings}, is_due, square)[0], self.dtype());
}

const Table kOps = {
    {"_linalg_eigh", kSolvable, HermitianEigen},
    {"_linalg_svd", kSolvable, Svd},
    {"linalg_lstsq", kSolvable, LeastSquares},
    {"linalg_matrix_exp", kInexact, MatrixExp},
};

}  // namespace
}  // namespace torch_tpu::lower
