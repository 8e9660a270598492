// Triangular systems, and the Cholesky and QR factorizations.

#include "lower/common.h"
#include "lower/matrix.h"

namespace torch_tpu::lower {
namespace {

Value SolveTriangular(const Value& a, const Value& b, bool upper, bool left, bool unit_diagonal) {
  if (!left) {
    return SwapLastDims(
        SolveTriangular(SwapLastDims(a), SwapLastDims(b), !upper, true, unit_diagonal));
  }
  Values pair = BroadcastBatches(a, b);
  return TriangularSolve(pair[0], {.lower = !upper, .unit_diagonal = unit_diagonal}, pair[1]);
}

Values SolveAndKeepMatrix(const Value& b, const Value& a, bool upper, bool transpose,
                          bool unit_diagonal) {
  return {
      SolveTriangular(transpose ? SwapLastDims(a) : a, b, upper != transpose, true, unit_diagonal),
      BroadcastBatches(a, b)[0]};
}

Value HasFailed(const Value& factor) {
  return ~Min(Real(Diagonal(factor)) > 0, {factor.rank() - 2});
}

// Returns the order of the first leading minor that is not positive definite, or 0. XLA reports
// only that there is one, so this finds it by bisection, in a loop that valid input never enters.
Value FirstBadMinor(const Value& a, const Value& failed) {
  Value extent = Maximum(Iota(a.shape(), -1), Iota(a.shape(), -2));
  Value high = Select(failed, Constant(a.size(-1), DType::Int), 0);
  auto is_open = [](const Values& ends) { return Max(ends[1] - ends[0] > 1, AllDims(ends[0])); };
  auto halve = [&](const Values& ends) -> Values {
    Value middle = (ends[0] + ends[1] + 1) / 2;
    Value is_inside = extent < BroadcastInDim(middle, a.shape(), AllDims(middle));
    Value fails = HasFailed(Cholesky(Select(is_inside, a, Identity(a.shape(), a.dtype()))));
    return {Select(fails, ends[0], middle), Select(fails, middle, ends[1])};
  };
  return While({FullLike(high, 0), high}, is_open, halve)[1];
}

Values CholeskyFactor(const Value& self, bool upper, bool check_errors) {
  TPU_REQUIRE(self.rank() >= 2 && self.size(-1) == self.size(-2));
  Value a = LowerTriangle(upper ? Adjoint(self) : self);
  Value factor = LowerTriangle(Cholesky(a));
  Value info = FirstBadMinor(a, HasFailed(factor));
  if (check_errors) CheckInfo(info, "the leading minor of order {} is not positive-definite");
  return {upper ? Adjoint(factor) : factor, info};
}

Value CholeskySolve(const Value& b, const Value& factor, bool upper) {
  Value half = TriangularSolve(factor, {.lower = !upper, .adjoint = upper}, b);
  return TriangularSolve(factor, {.lower = !upper, .adjoint = !upper}, half);
}

Value CholeskyInverse(const Value& factor, bool upper) {
  CheckInfo(Equal(Diagonal(factor), 0), "the matrix is singular: its diagonal has a zero");
  return CholeskySolve(Identity(factor.shape(), factor.dtype()), factor, upper);
}

Values Qr(const Value& a) {
  Values packed = Householder(a);
  int64_t rows = ResultType(1).shape.at(a.rank() - 2);
  return {OrthogonalFactor(packed[0], packed[1], rows),
          UpperTriangle(SliceDim(packed[0], -2, 0, rows))};
}

void RequireReflectors(const Value& vectors, const Value& scales) {
  TPU_REQUIRE(vectors.dtype() == scales.dtype() &&
              Leading(vectors.shape(), 2) == Leading(scales.shape(), 1));
  TPU_REQUIRE(scales.size(-1) <= std::min(vectors.size(-2), vectors.size(-1)));
}

Value ProductOfReflectors(const Value& vectors, const Value& scales) {
  RequireReflectors(vectors, scales);
  TPU_REQUIRE(vectors.size(-2) >= vectors.size(-1));
  return OrthogonalFactor(vectors, scales, vectors.size(-1));
}

Value MultiplyByQ(const Value& vectors, const Value& scales, const Value& b, bool left,
                  bool adjoint) {
  RequireReflectors(vectors, scales);
  Value q = OrthogonalFactor(vectors, scales, vectors.size(-2));
  if (adjoint) q = Adjoint(q);
  return left ? ExactMatmul(q, b) : ExactMatmul(b, q);
}

const Table kOps = {
    {"linalg_solve_triangular", kSolvable, SolveTriangular, {.strides = Strides::kColumnMajor}},
    {"triangular_solve", kSolvable, SolveAndKeepMatrix},
    {"linalg_cholesky_ex", kSolvable, CholeskyFactor},
    {"cholesky",
     kSolvable,
     [](Value a, bool upper) { return CholeskyFactor(a, upper, true)[0]; },
     {.strides = Strides::kColumnMajor}},
    {"_cholesky_solve_helper", kSolvable, CholeskySolve, {.strides = Strides::kColumnMajor}},
    {"cholesky_inverse", kSolvable, CholeskyInverse, {.strides = Strides::kColumnMajor}},
    {"linalg_qr", kSolvable, Qr},
    {"geqrf", kSolvable, Householder, {.strides = Strides::kColumnMajor}},
    {"linalg_householder_product",
     kSolvable,
     ProductOfReflectors,
     {.strides = Strides::kColumnMajor}},
    {"ormqr", kSolvable, MultiplyByQ, {.strides = Strides::kColumnMajor}},
};

}  // namespace
}  // namespace torch_tpu::lower
