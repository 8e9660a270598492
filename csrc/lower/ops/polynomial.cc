// Orthogonal polynomials, each from its three-term recurrence.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

// Returns the polynomial of degree k + 1, given the polynomials of degrees k - 1 and k.
using Recurrence = std::function<Value(const Value& k, const Value& previous, const Value& latest)>;

// Runs the recurrence up to `degree`. The polynomial of degree 0 is 1, and `linear` is the
// polynomial of degree 1.
Value Recur(const Value& degree, const Value& linear, const Recurrence& step) {
  Value wanted = Select(Abs(degree) < kInfinity, Convert(degree, DType::Int), -1);
  Value highest = Max(wanted, AllDims(wanted));
  Value start = Broadcast({linear, degree})[0];
  auto advance = [&](const Values& s) -> Values {
    Value next = step(Convert(s[0], linear.dtype()), s[1], s[2]);
    return {s[0] + 1, s[2], Select(s[0] < wanted, next, s[2])};
  };
  Value reached = While(
      {Constant(1, DType::Int), FullLike(start, 1), start},
      [&](const Values& s) { return s[0] < highest; }, advance)[2];
  return Select(wanted > 0, reached, Convert(Equal(wanted, 0), linear.dtype()));
}

// The four kinds of Chebyshev polynomial differ only at degree 1, which is kSlope * x + kOffset.
template <int kSlope, int kOffset>
Value Chebyshev(const Value& x, const Value& degree) {
  return Recur(degree, kSlope * x + kOffset,
               [&](const Value& /*k*/, const Value& p, const Value& q) { return 2 * x * q - p; });
}

template <int kSlope, int kOffset>
Value ShiftedChebyshev(const Value& x, const Value& degree) {
  return Chebyshev<kSlope, kOffset>(2 * x - 1, degree);
}

// `kScale` is 2 for the physicists' Hermite polynomials, and 1 for the probabilists'.
template <int kScale>
Value Hermite(const Value& x, const Value& degree) {
  return Recur(degree, kScale * x, [&](const Value& k, const Value& p, const Value& q) {
    return kScale * (x * q - k * p);
  });
}

Value Laguerre(const Value& x, const Value& degree) {
  return Recur(degree, 1 - x, [&](const Value& k, const Value& p, const Value& q) {
    return ((2 * k + (1 - x)) * q - k * p) / (k + 1);
  });
}

Value Legendre(const Value& x, const Value& degree) {
  return Recur(degree, x, [&](const Value& k, const Value& p, const Value& q) {
    return ((2 * k + 1) * x * q - k * p) / (k + 1);
  });
}

const Table kOps = {
    FloatPointwise("special_chebyshev_polynomial_t", kWideFloats, Chebyshev<1, 0>),
    FloatPointwise("special_chebyshev_polynomial_u", kWideFloats, Chebyshev<2, 0>),
    FloatPointwise("special_chebyshev_polynomial_v", kWideFloats, Chebyshev<2, -1>),
    FloatPointwise("special_chebyshev_polynomial_w", kWideFloats, Chebyshev<2, 1>),
    FloatPointwise("special_shifted_chebyshev_polynomial_t", kWideFloats, ShiftedChebyshev<1, 0>),
    FloatPointwise("special_shifted_chebyshev_polynomial_u", kWideFloats, ShiftedChebyshev<2, 0>),
    FloatPointwise("special_shifted_chebyshev_polynomial_v", kWideFloats, ShiftedChebyshev<2, -1>),
    FloatPointwise("special_shifted_chebyshev_polynomial_w", kWideFloats, ShiftedChebyshev<2, 1>),
    FloatPointwise("special_hermite_polynomial_h", kWideFloats, Hermite<2>),
    FloatPointwise("special_hermite_polynomial_he", kWideFloats, Hermite<1>),
    FloatPointwise("special_laguerre_polynomial_l", kWideFloats, Laguerre),
    FloatPointwise("special_legendre_polynomial_p", kWideFloats, Legendre),
};

}  // namespace
}  // namespace torch_tpu::lower
