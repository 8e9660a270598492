// Bessel and Airy functions, from integrals on which the midpoint rule converges exponentially.

#include <numbers>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

using std::numbers::pi;

// Integrates `f` over [0, 1] by the midpoint rule. `f` gets a vector of points, and returns its
// values along a new last dimension.
Value MeanOverUnit(int64_t points, DType dtype, const std::function<Value(const Value&)>& f) {
  Value samples = f((Iota({points}, 0, dtype) + 0.5) / points);
  return Mean(samples, {samples.rank() - 1});
}

// Returns exp(-|x|) I0(x). For a large x only small angles contribute, so the integral stops early.
Value ScaledI0(const Value& x) {
  Value size = Unsqueeze(Abs(x), -1);
  Value reach = Asin(Minimum(Sqrt(20 / size), 1));
  Value mean = MeanOverUnit(32, x.dtype(), [&](const Value& t) {
    return reach * Exp(-2 * size * Square(Sin(t * reach)));
  });
  return Select(IsInf(x), 0, mean * (2 / pi));
}

// Returns the factor in Hankel's integral representation: the integral over u > 0 of exp(-u) (u +
// u^2 / 2z)^(order - 1/2) / gamma(order + 1/2), for a real or an imaginary z. The variable of
// integration is log u.
Value HankelFactor(double order, const Value& z) {
  bool is_double = c10::toRealValueType(z.dtype()) == DType::Double;
  Value lined = Unsqueeze(z, -1);
  Value low = Minimum(Log(Abs(lined)), 0) - (is_double ? 76 : 36);
  Value span = 4 - low;
  return MeanOverUnit(is_double ? 512 : 192, low.dtype(), [&](const Value& t) {
    // Count down from the upper limit, where the terms are largest and rounding matters most.
    Value log_u = 4 - t * span;
    Value weight = span * Exp((order + 0.5) * log_u - Exp(log_u)) / std::tgamma(order + 0.5);
    return Convert(weight, z.dtype()) *
           Pow(1 + Convert(Exp(log_u), z.dtype()) / (2 * lined), order - 0.5);
  });
}

// Returns exp(x) K(x), where K is the modified Bessel function of the second kind.
Value ScaledK(double order, const Value& x) {
  return Select(Equal(x, 0), kInfinity, std::sqrt(pi / 2) / Sqrt(x) * HankelFactor(order, x));
}

// Returns the Hankel function J(x) + i Y(x).
Value Hankel(double order, const Value& x) {
  Value wave = Complex(Cos(x), Sin(x));
  Value phase = Constant(c10::polar(1.0, -pi * (order / 2 + 0.25)), wave.dtype());
  return wave * phase * Convert(Sqrt(2 / (pi * x)), wave.dtype()) *
         HankelFactor(order, Complex(FullLike(x, 0), -x));
}

// Near zero, Y is so much larger than J that the Hankel function loses J's digits, so J uses
// Bessel's integral there.
template <int kOrder>
Value BesselJ(const Value& x) {
  Value near = MeanOverUnit(16, x.dtype(), [&](const Value& t) {
    Value argument = Unsqueeze(x, -1) * Sin(t * pi);
    return kOrder == 0 ? Cos(argument) : Sin(argument) * Sin(t * pi);
  });
  Value far = Real(Hankel(kOrder, Abs(x)));
  return Select(Abs(x) < 5, near, kOrder == 0 ? far : far * Sign(x));
}

template <int kOrder>
Value BesselY(const Value& x) {
  return Select(Equal(x, 0), -kInfinity, Imag(Hankel(kOrder, x)));
}

Value Airy(const Value& x) {
  Value zeta = Abs(x) * Sqrt(Abs(x)) * (2.0 / 3);
  Value hankel = Hankel(1.0 / 3, zeta);
  Value oscillating = Real(hankel) * std::cos(pi / 6) - Imag(hankel) * std::sin(pi / 6);
  Value decaying = ScaledK(1.0 / 3, zeta) * Exp(-zeta) / pi;
  Value tangent =
      1 / (std::cbrt(9) * std::tgamma(2.0 / 3)) - x / (std::cbrt(3) * std::tgamma(1.0 / 3));
  return Select(Abs(x) < 1e-5, tangent, Sqrt(Abs(x) / 3) * Select(x < 0, oscillating, decaying));
}

const Table kOps = {
    FloatPointwise("special_i0e", kFloats, ScaledI0),
    FloatPointwise("special_i1e", kFloats, BesselI1e),
    FloatPointwise("i0 special_modified_bessel_i0", kFloats,
                   [](Value x) { return ScaledI0(x) * Exp(Abs(x)); }),
    FloatPointwise("special_i1 special_modified_bessel_i1", kFloats,
                   [](Value x) { return BesselI1e(x) * Exp(Abs(x)); }),
    FloatPointwise("special_scaled_modified_bessel_k0", kWideFloats,
                   [](Value x) { return ScaledK(0, x); }),
    FloatPointwise("special_scaled_modified_bessel_k1", kWideFloats,
                   [](Value x) { return ScaledK(1, x); }),
    FloatPointwise("special_modified_bessel_k0", kWideFloats,
                   [](Value x) { return ScaledK(0, x) * Exp(-x); }),
    FloatPointwise("special_modified_bessel_k1", kWideFloats,
                   [](Value x) { return ScaledK(1, x) * Exp(-x); }),
    FloatPointwise("special_bessel_j0", kWideFloats, BesselJ<0>),
    FloatPointwise("special_bessel_j1", kWideFloats, BesselJ<1>),
    FloatPointwise("special_bessel_y0", kWideFloats, BesselY<0>),
    FloatPointwise("special_bessel_y1", kWideFloats, BesselY<1>),
    FloatPointwise("special_spherical_bessel_j0", kWideFloats,
                   [](Value x) { return Select(Equal(x, 0), 1, Select(IsInf(x), 0, Sin(x) / x)); }),
    FloatPointwise("special_airy_ai", kWideFloats, Airy),
};

}  // namespace
}  // namespace torch_tpu::lower
