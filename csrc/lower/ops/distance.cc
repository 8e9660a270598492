// Distances between all pairs of rows.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Differences(const Value& a, const Value& b) {
  TPU_REQUIRE(a.rank() >= 2 && b.rank() >= 2 && a.size(-1) == b.size(-1));
  return Unsqueeze(a, -2) - Unsqueeze(b, -3);
}

Value Distances(const Value& a, const Value& b, double order) {
  TPU_REQUIRE(order >= 0);
  Value differences = Differences(a, b);
  return Norm(differences, order, {differences.rank() - 1});
}

// Returns only the gradient of `a`.
Value DistancesBackward(const Value& grad, const Value& a, const Value& b, double order,
                        const Value& distances) {
  Value differences = Differences(a, b);
  Value distance = Unsqueeze(distances, -1);
  Value share = order == 0           ? ZeroOf(a)
                : order == kInfinity ? Convert(Equal(Abs(differences), distance), a.dtype())
                                     : Pow(Abs(differences) / distance, order - 1);
  Value slopes = Select(Equal(differences, 0), 0, Sign(differences) * share);
  return Sum(slopes * Unsqueeze(grad, -1), {slopes.rank() - 2});
}

// Returns a matrix with the index of each pair of rows in the flattened upper triangle, and -1 on
// the diagonal.
Value PairPositions(int64_t rows) {
  Value row = Iota({rows, rows}, 0, IndexDType(2 * rows * rows));
  Value column = SwapLastDims(row);
  Value first = Minimum(row, column);
  return Select(Equal(row, column), -1, first * (2 * rows - first - 1) / 2 + Abs(row - column) - 1);
}

Value PairDistances(const Value& x, double order) {
  int64_t rows = x.size(0);
  Value zeros = Constant(0, x.dtype(), {rows * (rows - 1) / 2});
  return Scatter(zeros, {0}, {PairPositions(rows)}, Distances(x, x, order), Overwrite);
}

Value PairDistancesBackward(const Value& grad, const Value& x, double order,
                            const Value& distances) {
  Value positions = PairPositions(x.size(0));
  return DistancesBackward(Take(grad, 0, positions), x, x, order, Take(distances, 0, positions));
}

const Table kOps = {
    {"_cdist_forward", kWideFloats, Distances},
    {"_cdist_backward", kWideFloats, DistancesBackward},
    {"_pdist_forward", kWideFloats, PairDistances},
    {"_pdist_backward", kWideFloats, PairDistancesBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
