// Exponentials, logarithms, trigonometry, and the parts of complex numbers.

#include <numbers>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

using std::numbers::ln10;
using std::numbers::ln2;
using std::numbers::pi;

// The result is exact for powers of two, as users expect of a base-2 logarithm.
Value Log2(const Value& x) {
  Value estimate = Log(x) / ln2;
  if (IsComplex(x)) return estimate;
  return Select(Equal(Pow(2, Round(estimate)), x), Round(estimate), estimate);
}

Value Log10(const Value& x) {
  Value estimate = Log(x) / ln10;
  if (IsComplex(x)) return estimate;
  return Select(Equal(Pow(10, Round(estimate)), x), Round(estimate), estimate);
}

// Returns x * logarithm, but 0 where x is 0, unless the logarithm's argument `y` is NaN.
Value TimesLog(const Value& x, const Value& y, const Value& logarithm) {
  return Select(Equal(x, 0) & ~IsNan(y), 0, x * logarithm);
}

Value Logit(Value x, std::optional<double> eps) {
  if (eps && *eps >= 0) x = Select(x < *eps, *eps, Select(x > 1 - *eps, 1 - *eps, x));
  return Log(x / (1 - x));
}

Value LogitBackward(const Value& grad, const Value& x, std::optional<double> eps) {
  bool clamps = eps && *eps >= 0;
  double margin = clamps ? *eps : 0;
  return Select((x < margin) | (x > 1 - margin), clamps ? 0 : kNan, grad / (x * (1 - x)));
}

Value Angle(const Value& x) {
  if (IsComplex(x)) return Atan2(Imag(x), Real(x));
  return Select(IsNan(x), x, Convert(x < 0, x.dtype()) * pi);
}

Value FromParts(const Value& real, const Value& imag) {
  TPU_REQUIRE(real.dtype() == imag.dtype());
  return Complex(real, imag);
}

Values Frexp(const Value& self) {
  Value x = Widen(self);
  bool is_double = x.dtype() == DType::Double;
  int64_t shift = is_double ? 52 : 23;
  int64_t bias = is_double ? 1022 : 126;
  Value bits = Bitcast(x, is_double ? DType::Long : DType::Int);
  Value is_regular = NotEqual(x, 0) & (Abs(x) < kInfinity);
  Value exponent = Select(is_regular, (ShiftRightLogical(bits, shift) & (2 * bias + 3)) - bias, 0);
  return {Convert(Bitcast(bits - (exponent << shift), x.dtype()), self.dtype()),
          Convert(exponent, DType::Int)};
}

const Table kOps = {
    FloatPointwise("exp", kInexact, Exp),
    FloatPointwise("exp2", kInexact,
                   [](Value x) { return IsComplex(x) ? Exp(x * ln2) : Pow(2, x); }),
    FloatPointwise("expm1", kInexact, Expm1),
    FloatPointwise("log", kInexact, Log),
    FloatPointwise("log2", kInexact, Log2),
    FloatPointwise("log10", kInexact, Log10),
    FloatPointwise("log1p", kInexact, Log1p),
    Pointwise("logaddexp", kInexact, LogAddExp),
    Pointwise("logaddexp2", kFloats,
              [](Value a, Value b) { return LogAddExp(a * ln2, b * ln2) / ln2; }),
    FloatPointwise("xlogy.Tensor", kFloats,
                   [](Value x, Value y) { return TimesLog(x, y, Log(y)); }),
    FloatPointwise("special_xlog1py", kFloats,
                   [](Value x, Value y) { return TimesLog(x, y, Log1p(y)); }),
    FloatPointwise("logit", kFloats, Logit),
    Pointwise("logit_backward", kFloats, LogitBackward),
    FloatPointwise("sqrt", kInexact, Sqrt),
    FloatPointwise("rsqrt", kInexact, Rsqrt),
    Pointwise("hypot", kFloats,
              [](Value a, Value b) {
                return Select(IsInf(a) | IsInf(b), kInfinity, Abs(Complex(a, b)));
              }),

    FloatPointwise("sin", kInexact, Sin),
    FloatPointwise("cos", kInexact, Cos),
    FloatPointwise("tan", kInexact, Tan),
    FloatPointwise("asin", kInexact, Asin),
    FloatPointwise("acos", kInexact, Acos),
    FloatPointwise("atan", kInexact, Atan),
    FloatPointwise("atan2", kFloats, Both<Atan2>),
    FloatPointwise("sinh", kInexact, Sinh),
    FloatPointwise("cosh", kInexact, Cosh),
    FloatPointwise("tanh", kInexact, Tanh),
    FloatPointwise("asinh", kInexact, Asinh),
    FloatPointwise("acosh", kInexact, Acosh),
    FloatPointwise("atanh", kInexact, Atanh),
    FloatPointwise("sinc", kInexact,
                   [](Value x) { return Select(Equal(x, 0), 1, Sin(x * pi) / (x * pi)); }),

    FloatPointwise("angle", kInexact, Angle),
    ExactPointwise("_conj_physical conj_physical.out", kAll, Conj),
    {"complex", kWideFloats, FromParts, {.strides = Strides::kPointwise}},
    {"polar",
     kWideFloats,
     [](Value r, Value angle) { return FromParts(r * Cos(angle), r * Sin(angle)); },
     {.strides = Strides::kPointwise}},
    {"frexp.Tensor", kFloats, Frexp, {.strides = Strides::kPointwise}},
};

}  // namespace
}  // namespace torch_tpu::lower
