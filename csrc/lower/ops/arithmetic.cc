// Pointwise arithmetic, rounding and bit operations.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value NonzeroDivisor(const Value& b) {
  if (IsInteger(b)) CheckAll(NotEqual(b, 0), "ZeroDivisionError");
  return b;
}

Value Trunc(const Value& x) { return IsFloat(x) ? Select(x < 0, Ceil(x), Floor(x)) : x; }

// Whether C's remainder (with the dividend's sign) differs from Python's (with the divisor's).
Value RoundsWrongWay(const Value& remainder, const Value& b) {
  return NotEqual(remainder, 0) & NotEqual(remainder < 0, b < 0);
}

Value Remainder(const Value& a, const Value& b) {
  Value remainder = a % NonzeroDivisor(b);
  return Select(RoundsWrongWay(remainder, b), remainder + b, remainder);
}

Value FloorDivide(const Value& a, const Value& b) {
  Value remainder = a % NonzeroDivisor(b);
  // Flooring a / b would be wrong where that quotient rounds up to a whole number.
  Value quotient = ExactDivide(a - remainder, b);
  quotient = Select(RoundsWrongWay(remainder, b), quotient - 1, quotient);
  if (IsInteger(a)) return quotient;
  Value whole = Select(Equal(quotient, 0), CopySign(ZeroOf(a), a / b), Round(quotient));
  return Select(Equal(b, 0), a / b, whole);
}

Value Divide(const Value& a, const Value& b, const std::optional<std::string>& rounding) {
  if (!rounding) {
    DType dtype = WideDType(ResultType().dtype);
    return ExactDivide(Convert(a, dtype), Convert(b, dtype));
  }
  RequireDType(a.dtype(), kReals);
  return *rounding == "floor" ? FloorDivide(a, b) : Trunc(ExactDivide(a, NonzeroDivisor(b)));
}

// Exponentiation by squaring. XLA's integer power looks only at the lowest six bits of the
// exponent.
Value IntegerPower(const Value& base, const Value& exponent) {
  Values start = Broadcast({FullLike(base, 1), base, exponent});
  int64_t bits = 8 * static_cast<int64_t>(c10::elementSize(base.dtype()));
  Value power = For(bits, start, [](const Value&, const Values& s) -> Values {
    return {Select(Equal(s[2] & 1, 1), s[0] * s[1], s[0]), Square(s[1]),
            ShiftRightLogical(s[2], 1)};
  })[0];
  return Select((exponent < 0) & NotEqual(Abs(base), 1), 0, power);
}

Value Power(const Value& base, const Value& exponent) {
  if (IsInteger(base)) return IntegerPower(base, exponent);
  return IsComplex(base) ? Select(Equal(exponent, 0), 1, Pow(base, exponent)) : Pow(base, exponent);
}

Value PowerOfConstant(const Value& self, const c10::Scalar& exponent) {
  Value x = Widen(Convert(self, ResultType().dtype));
  if (exponent.isBoolean()) return exponent.toBool() ? x : FullLike(x, 1);
  if (exponent.equal(0)) return FullLike(x, 1);
  if (exponent.equal(1)) return x;
  if (exponent.equal(2)) return x * x;
  if (exponent.equal(3)) return x * x * x;
  if (exponent.equal(0.5)) return Sqrt(x);
  if (exponent.equal(-0.5)) return Rsqrt(x);
  if (exponent.equal(-1)) return 1 / x;
  if (exponent.equal(-2)) return 1 / (x * x);
  return Power(x, Constant(exponent, x.dtype()));
}

// Starting from the nearer end makes both ends exact.
Value Lerp(const Value& start, const Value& end, const Value& weight) {
  Value span = end - start;
  return Select(Abs(weight) < 0.5, start + weight * span, end - span * (1 - weight));
}

Value Clip(Value x, const Optional& low, const Optional& high) {
  if (low) x = Maximum(x, *low);
  return high ? Minimum(x, *high) : x;
}

Value RoundToDecimals(const Value& x, int64_t decimals) {
  Value scale = Constant(std::pow(10.0, std::abs(decimals)), x.dtype());
  return decimals < 0 ? Round(ExactDivide(x, scale)) * scale : ExactDivide(Round(x * scale), scale);
}

Value RealSign(const Value& x) {
  if (IsBool(x)) return x;
  return Convert(x > 0, x.dtype()) - Convert(x < 0, x.dtype());
}

Value ShiftRight(const Value& x, const Value& count) {
  bool is_signed = c10::isSignedType(x.dtype());
  return is_signed ? ShiftRightArithmetic(x, count) : ShiftRightLogical(x, count);
}

Value Gcd(const Value& a, const Value& b) {
  return While(
      Broadcast({Abs(a), Abs(b)}),
      [](const Values& s) { return Max(NotEqual(s[1], 0), AllDims(s[1])); },
      [](const Values& s) -> Values {
        Value done = Equal(s[1], 0);
        return {Select(done, s[0], s[1]), Select(done, 0, s[0] % s[1])};
      })[0];
}

Value NanToNum(const Value& x, std::optional<double> nan, std::optional<double> positive,
               std::optional<double> negative) {
  if (IsComplex(x)) {
    return Complex(NanToNum(Real(x), nan, positive, negative),
                   NanToNum(Imag(x), nan, positive, negative));
  }
  if (!IsFloat(x)) return x;
  Value finite = Select(Equal(x, kInfinity), positive.value_or(Largest(x.dtype())), x);
  finite = Select(Equal(x, -kInfinity), negative.value_or(-Largest(x.dtype())), finite);
  return Select(IsNan(x), nan.value_or(0), finite);
}

const Table kOps = {
    Pointwise("add.Tensor", kAll,
              [](Value a, Value b, Factor alpha) { return a + alpha.Times(b); }),
    Pointwise("sub.Tensor", kNumbers,
              [](Value a, Value b, Factor alpha) { return a - alpha.Times(b); }),

    Pointwise("mul.Tensor", kAll, Both<operator*>),
    FloatPointwise("div.Tensor", kInexact, [](Value a, Value b) { return ExactDivide(a, b); }),
    Pointwise("div.Tensor_mode", kAll, Divide),
    Pointwise("floor_divide", kReals, FloorDivide),
    ExactPointwise("remainder.Tensor remainder.Scalar_Tensor", kReals, Remainder),
    ExactPointwise("fmod.Tensor", kReals, [](Value a, Value b) { return a % NonzeroDivisor(b); }),
    Pointwise("pow.Tensor_Tensor pow.Scalar", kNumbers, Power),
    {"pow.Tensor_Scalar", kAll, PowerOfConstant},
    Pointwise("addcmul", kNumbers,
              [](Value x, Value a, Value b, Factor value) { return x + value.Times(a) * b; }),
    Pointwise(
        "addcdiv", kInexact,
        [](Value x, Value a, Value b, Factor value) { return x + ExactDivide(value.Times(a), b); }),
    Pointwise("lerp.Tensor", kInexact, Lerp),
    Pointwise("lerp.Scalar", kInexact,
              [](Value a, Value b, RuntimeScalar t) { return Lerp(a, b, t); }),
    ExactPointwise("neg", kNumbers, [](Value x) { return -x; }),
    ExactPointwise("abs", kNumbers, Abs),
    FloatPointwise("reciprocal", kInexact, [](Value x) { return 1 / x; }),
    ExactPointwise("sign", kOrdered, RealSign),
    ExactPointwise("sgn", kAll, [](Value x) { return IsComplex(x) ? Sign(x) : RealSign(x); }),
    FloatPointwise("copysign.Tensor", kFloats, CopySign),
    ExactPointwise("nextafter", kFloats, Both<NextAfter>),
    ExactPointwise("nan_to_num", kAll, NanToNum),

    ExactPointwise("maximum clamp_min clamp_min.Tensor", kOrdered, Both<Maximum>),
    ExactPointwise("minimum clamp_max clamp_max.Tensor", kOrdered, Both<Minimum>),
    ExactPointwise("fmax", kOrdered,
                   [](Value a, Value b) { return Select(IsNan(a) | (b > a), b, a); }),
    ExactPointwise("fmin", kOrdered,
                   [](Value a, Value b) { return Select(IsNan(a) | (b < a), b, a); }),
    ExactPointwise("clamp clamp.Tensor", kReals, Clip),

    Pointwise("ceil", kReals, [](Value x) { return IsFloat(x) ? Ceil(x) : x; }),
    Pointwise("floor", kReals, [](Value x) { return IsFloat(x) ? Floor(x) : x; }),
    Pointwise("round", kReals, [](Value x) { return IsFloat(x) ? Round(x) : x; }),
    Pointwise("round.decimals", kFloats, RoundToDecimals),
    Pointwise("trunc", kReals, Trunc),
    Pointwise("frac", kFloats, [](Value x) { return x - Trunc(x); }),

    Pointwise("bitwise_not", kIntegral, [](Value x) { return ~x; }),
    Pointwise("bitwise_and.Tensor", kIntegral, Both<operator&>),
    Pointwise("bitwise_or.Tensor", kIntegral, Both<operator| >),
    Pointwise("bitwise_xor.Tensor", kIntegral, Both<operator^ >),
    Pointwise("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar", kInts,
              [](Value x, Value count) { return x << count; }),
    Pointwise("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar", kInts, ShiftRight),
    Pointwise("gcd", kInts, Gcd),
    Pointwise("lcm", kInts, [](Value a, Value b) { return Abs(a / Maximum(Gcd(a, b), 1) * b); }),
};

}  // namespace
}  // namespace torch_tpu::lower
