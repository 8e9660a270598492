// The error function, the gamma function, and their relatives.

#include <numbers>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

// Returns exp(x^2) erfc(x). For a large x, where exp(x^2) would overflow, it uses Laplace's
// continued fraction.
Value Erfcx(const Value& x) {
  Value fraction = x;
  for (int depth = 16; depth > 0; --depth) fraction = x + 0.5 * depth / fraction;
  return Select(x < 5, Exp(x * x) * Erfc(x), inv_sqrtpi / fraction);
}

Value LogNormalCdf(const Value& x) {
  Value t = x * (1 / sqrt2);
  return Select(x < -1, Log(Erfcx(-t) / 2) - t * t, Log1p(-Erfc(t) / 2));
}

// erfinv(2p - 1) loses the digits of a small p, so the tails use Newton's method instead.
Value NormalQuantile(const Value& p) {
  Value tail = Minimum(p, 1 - p);
  Value far = For(6, {-Sqrt(-2 * Log(tail))}, [&](const Value& /*i*/, const Values& x) -> Values {
    return {x[0] - (LogNormalCdf(x[0]) - Log(tail)) * Erfcx(x[0] / -sqrt2) * std::sqrt(pi / 2)};
  })[0];
  Value quantile =
      Select((tail > 0) & (tail < 0.1), CopySign(far, p - 0.5), sqrt2 * ErfInv(2 * p - 1));
  return Select(tail < 0, kNan, quantile);
}

Value Entropy(const Value& x) {
  return Select(x < 0, -kInfinity, Select(Equal(x, 0), 0, -x * Log(x)));
}

Value DigammaWithPole(const Value& x) { return Select(Equal(x, 0), -1 / x, Digamma(x)); }

// The Hurwitz zeta function for q > 0: the first terms of the sum, and the Euler-Maclaurin formula
// for the rest. XLA's zeta unrolls these loops, which in float64 costs the TPU compiler a gigabyte
// per call.
Value PositiveZeta(const Value& s, const Value& q) {
  constexpr int kFirstTerms = 10;
  // B(2k) / (2k)!, where B are the Bernoulli numbers.
  const std::vector<double> weights = {1 / 12.0,          -1 / 720.0,
                                       1 / 30240.0,       -1 / 1209600.0,
                                       1 / 47900160.0,    -691 / 1307674368000.0,
                                       1 / 74724249600.0, -3617 / 10670622842880000.0};
  auto add_term = [&](const Value& i, const Values& sums) -> Values {
    Value term = Pow(q + Convert(i, q.dtype()), -s);
    return {sums[0] + term, term};
  };
  Value zeros = FullLike(q, 0);
  Values sums = For(kFirstTerms + 1, {zeros, zeros}, add_term);
  const Value &head = sums[0], &last = sums[1];

  Value end = q + kFirstTerms;
  Value table = Vector(weights, q.dtype());
  auto correct = [&](const Value& k, const Values& state) -> Values {
    Value order = s + Convert(2 * k + 1, q.dtype());
    return {state[0] + state[1] * DynamicSlice(table, {k}, {1}),
            state[1] * order * (order + 1) / (end * end)};
  };
  Value tail = For(std::ssize(weights), {last * (end / (s - 1) - 0.5), last * s / end}, correct)[0];
  return Select(Equal(last, 0), head, head + tail);
}

// For a negative q, the terms in which q + n is below zero are summed by reflection.
Value HurwitzZeta(const Value& s, const Value& q) {
  Value fraction = q - Floor(q);
  Values starts = Broadcast({Select(q <= 0, fraction, q), 1 - fraction, 1 - q, s});
  starts.pop_back();
  Value sums = PositiveZeta(s, Stack(starts, 0));
  Value above = At(sums, 0, 0);
  Value below = Select(Equal(s % 2, 0), FullLike(s, 1), -1) * (At(sums, 0, 1) - At(sums, 0, 2));
  Value reflected =
      Select(Equal(fraction, 0), kInfinity, Select(Equal(s % 1, 0), above + below, kNan));
  return Select(s > 1, Select(q <= 0, reflected, above),
                Select(Equal(s, 1), kInfinity, FullLike(s, kNan)));
}

Value PolygammaOf(int64_t order, const Value& x) {
  if (order == 0) return DigammaWithPole(x);
  return HurwitzZeta(Constant(order + 1, x.dtype()), x) *
         ((order % 2 == 1 ? 1 : -1) * std::tgamma(order + 1));
}

// Returns x^a e^-x / Gamma(a), using Stirling's series at a + 16. XLA's lgamma in float64 costs the
// TPU compiler seconds and a gigabyte per call.
Value GammaWeight(const Value& a, const Value& x) {
  constexpr int kShift = 16;
  Value z = a + kShift;
  auto multiply = [&](const Value& i, const Values& product) -> Values {
    return {product[0] * ((a + Convert(i, a.dtype())) / z)};
  };
  Value rising = For(kShift, {FullLike(a, 1)}, multiply)[0];
  Value inverse = 1 / z;
  Value series = FullLike(a, 0);
  for (double weight : {1 / 1188.0, -1 / 1680.0, 1 / 1260.0, -1 / 360.0, 1 / 12.0}) {
    series = series * inverse * inverse + weight;
  }
  return rising * Sqrt(z / (2 * pi)) * Exp(a * Log(x * inverse) + (z - x) - series * inverse);
}

// Returns the regularized incomplete gamma functions P and Q, for float64 operands. Where x < a + 1
// a series gives P, and elsewhere a continued fraction gives Q. The other is 1 minus that.
Values IncompleteGamma(const Value& a, const Value& x) {
  Value is_regular = (a > 0) & (x > 0) & (a < kInfinity) & (x < kInfinity);
  Value uses_series = x < a + 1;
  Value one = Constant(1, DType::Double, is_regular.shape());
  Value first = Select(uses_series, one / a, one / (x + 1 - a));

  // `c` and `d` are the state of Lentz's method for the continued fraction. For the series, `d` is
  // the latest term.
  enum : uint8_t { kStep, kSum, kC, kD, kActive };
  auto refine = [&](const Values& s) -> Values {
    const Value& i = s[kStep];
    Value b = x + 1 - a + 2 * i;
    Value c = b + i * (a - i) / s[kC];
    Value d = Select(uses_series, s[kD] * x / (a + i), 1 / (b + i * (a - i) * s[kD]));
    Value sum = Select(uses_series, s[kSum] + d, s[kSum] * c * d);
    // A TPU's float64 has only 48 bits of precision, so the tolerance cannot be tighter.
    Value is_changing = Abs(sum - s[kSum]) > 1e-14 * Abs(sum);
    return {i + 1, Select(s[kActive], sum, s[kSum]), c, d, s[kActive] & is_changing};
  };
  Value sum = While(
      {Constant(1, DType::Double), first, one * 1e30, first, is_regular},
      [](const Values& s) { return Max(s[kActive], AllDims(s[kActive])); }, refine)[kSum];
  Value smaller = sum * GammaWeight(a, x);

  Value is_undefined = ~((a >= 0) & (x >= 0)) | Equal(a, x);
  Value limit = Select(is_undefined, kNan, Convert(x > a, DType::Double));
  return {Select(is_regular, Select(uses_series, smaller, 1 - smaller), limit),
          Select(is_regular, Select(uses_series, 1 - smaller, smaller), 1 - limit)};
}

// Computes in float64, because GammaWeight's exponent is a difference of large terms, which would
// lose all its digits in float32.
template <int kWhich>
Value Igamma(const Value& a, const Value& x) {
  return Convert(IncompleteGamma(Convert(a, DType::Double), Convert(x, DType::Double))[kWhich],
                 a.dtype());
}

// Returns the derivative of a gamma sample with respect to its shape parameter, at a fixed
// quantile.
Value GammaSampleSlope(const Value& shape, const Value& sample) {
  Value a = Convert(shape, DType::Double);
  Value x = Convert(sample, DType::Double);
  Value step = 1e-4 * Minimum(a, Sqrt(a));
  Values tails = IncompleteGamma(Stack({a - step, a + step}, 0), x);
  Value change = Select(x < a + 1, At(tails[0], 0, 0) - At(tails[0], 0, 1),
                        At(tails[1], 0, 1) - At(tails[1], 0, 0));
  Value density = GammaWeight(a, x) / x;
  return Convert(Select(x > 0, change / (2 * step) / density, 0), shape.dtype());
}

// Returns how a sample `x` of a beta distribution moves with the first shape parameter, divided by
// 1 - x. It differentiates the continued fraction of the distribution function, which is that of
// the mirrored distribution where `x` is large.
Value BetaSampleSlope(const Value& x, const Value& a, const Value& total) {
  Value is_mirrored = x > (a + 1) / (total + 2);
  Value z = Select(is_mirrored, 1 - x, x);
  Value p = Select(is_mirrored, total - a, a);
  Value q = Select(is_mirrored, a, total - a);
  // The state has the number of a pair of terms, the fraction from there on, and its derivative.
  auto deepen = [&](const Values& state) -> Values {
    Value fraction = state[1], slope = state[2];
    auto add_term = [&](const Value& term, const Value& by_p, const Value& by_q) {
      slope = (Select(is_mirrored, by_q, by_p) - term * slope / fraction) / fraction;
      fraction = 1 + term / fraction;
    };
    const Value& m = state[0];
    Value per_q = m * z / ((p + 2 * m - 1) * (p + 2 * m));
    Value even = per_q * (q - m);
    add_term(even, -even * (1 / (p + 2 * m - 1) + 1 / (p + 2 * m)), per_q);
    Value n = m - 1;
    Value per_total = -(p + n) * z / ((p + 2 * n) * (p + 2 * n + 1));
    Value odd = per_total * (total + n);
    add_term(odd, per_total + odd * (n / ((p + n) * (p + 2 * n)) - 1 / (p + 2 * n + 1)), per_total);
    return {n, fraction, slope};
  };
  Value largest = Max(Select(total < 1e8, total, 0), AllDims(total));
  Value ones = FullLike(z, 1);
  Values end = While(
      {Ceil(Sqrt(Maximum(largest, 0))) + 24, ones, ones - 1},
      [](const Values& state) { return state[0] > 0; }, deepen);
  Value by_weight = Log(x) + Digamma(total) - Digamma(Select(is_mirrored, a, a + 1));
  Value slope = x / p * (by_weight - end[2] / end[1]) / end[1];
  return Select(Equal(x, 0), 0, Select(is_mirrored, slope, -slope));
}

const Table kOps = {
    FloatPointwise("erf", kFloats, Erf),
    FloatPointwise("erfc", kFloats, Erfc),
    FloatPointwise("erfinv", kFloats, ErfInv),
    FloatPointwise("special_erfcx", kWideFloats, Erfcx),
    FloatPointwise("special_log_ndtr", kWideFloats, LogNormalCdf),
    FloatPointwise("special_ndtri", kWideFloats, NormalQuantile),
    FloatPointwise("special_entr", kFloats, Entropy),
    FloatPointwise("lgamma", kFloats, Lgamma),
    FloatPointwise("digamma", kFloats, DigammaWithPole),
    FloatPointwise("polygamma", kFloats, PolygammaOf),
    FloatPointwise("special_zeta", kWideFloats, HurwitzZeta),
    Pointwise("igamma", kFloats, Igamma<0>),
    Pointwise("igammac", kFloats, Igamma<1>),
    Pointwise("_standard_gamma_grad", kFloats, GammaSampleSlope),
    Pointwise("_dirichlet_grad", kFloats, BetaSampleSlope),
};

}  // namespace
}  // namespace torch_tpu::lower
