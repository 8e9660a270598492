#pragma once

#include <limits>

#include "hlo/function.h"

// Constants and elementwise ops. Operands broadcast against each other as in NumPy, and must agree
// in dtype.
namespace torch_tpu::hlo {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

bool IsFloat(const Value& x);
bool IsComplex(const Value& x);
bool IsInteger(const Value& x);  // False for bool.
bool IsBool(const Value& x);

Value Constant(const c10::Scalar& number, DType dtype, const Dims& shape = {});
Value FullLike(const Value& x, const c10::Scalar& number);
// Returns a constant array. `bytes` holds its elements in row-major order.
Value Literal(const Type& type, std::string_view bytes);
Value Vector(const std::vector<double>& numbers, DType dtype);
// The least and the greatest value of a dtype, which are infinite for floats. They are the
// identities of maximum and minimum.
Value Lowest(DType dtype);
Value Highest(DType dtype);
// The greatest finite number of a floating dtype.
double Largest(DType dtype);
// The gap between 1 and the next representable number. `dtype` must be float32 or wider.
double Epsilon(DType dtype);

// An operand of a binary op: a Value, or a C++ number that takes the dtype of the other operand, as
// in `x * 2`.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Value value) : value_(std::move(value)) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  Operand(T number) : number_(number) {}
  // NOLINTEND(google-explicit-constructor)

  Value AsValueLike(const Operand& other) const;

 private:
  Value value_;
  c10::Scalar number_;
};

// Casts as C++ does on the CPU. `overflow` matters only if `x` is a runtime scalar, which the host
// converts.
Value Convert(const Value& x, DType dtype, Overflow overflow = Overflow::kWrap);
// Reinterprets the bits of `x`. If the widths differ, the narrower side has one more dimension:
// float32[n] becomes uint8[n, 4].
Value Bitcast(const Value& x, DType dtype);

Value Unary(std::string_view op, const Value& x);
Value Binary(std::string_view op, const Operand& a, const Operand& b);
Value Compare(std::string_view direction, const Operand& a, const Operand& b);
Value Select(const Value& condition, const Operand& if_true, const Operand& if_false);

Value Complex(const Value& real, const Value& imag);
Value Real(const Value& x);
Value Imag(const Value& x);
Value Conj(const Value& x);
Value Abs(const Value& x);
Value IsNan(const Value& x);
Value IsInf(const Value& x);
Value SignBit(const Value& x);
Value Erf(const Value& x);
Value Clamp(const Value& x, const Operand& low, const Operand& high);

#define TPU_UNARY(name, op) \
  inline Value name(const Value& x) { return Unary(op, x); }
#define TPU_BINARY(name, op) \
  inline Value name(const Operand& a, const Operand& b) { return Binary(op, a, b); }
#define TPU_COMPARE(name, direction) \
  inline Value name(const Operand& a, const Operand& b) { return Compare(direction, a, b); }

TPU_UNARY(operator-, "stablehlo.negate")
TPU_UNARY(operator~, "stablehlo.not")
TPU_UNARY(Ceil, "stablehlo.ceil")
TPU_UNARY(Cos, "stablehlo.cosine")
TPU_UNARY(Exp, "stablehlo.exponential")
TPU_UNARY(Expm1, "stablehlo.exponential_minus_one")
TPU_UNARY(Floor, "stablehlo.floor")
TPU_UNARY(Log, "stablehlo.log")
TPU_UNARY(Log1p, "stablehlo.log_plus_one")
TPU_UNARY(Logistic, "stablehlo.logistic")
TPU_UNARY(Round, "stablehlo.round_nearest_even")
TPU_UNARY(Rsqrt, "stablehlo.rsqrt")
TPU_UNARY(Sign, "stablehlo.sign")
TPU_UNARY(Sin, "stablehlo.sine")
TPU_UNARY(Sqrt, "stablehlo.sqrt")
TPU_UNARY(Tan, "stablehlo.tan")
TPU_UNARY(Tanh, "stablehlo.tanh")
TPU_UNARY(Acos, "chlo.acos")
TPU_UNARY(Acosh, "chlo.acosh")
TPU_UNARY(Asin, "chlo.asin")
TPU_UNARY(Asinh, "chlo.asinh")
TPU_UNARY(Atan, "chlo.atan")
TPU_UNARY(Atanh, "chlo.atanh")
TPU_UNARY(BesselI1e, "chlo.bessel_i1e")
TPU_UNARY(Cosh, "chlo.cosh")
TPU_UNARY(Digamma, "chlo.digamma")
TPU_UNARY(Erfc, "chlo.erfc")
TPU_UNARY(ErfInv, "chlo.erf_inv")
TPU_UNARY(Lgamma, "chlo.lgamma")
TPU_UNARY(Sinh, "chlo.sinh")

TPU_BINARY(operator+, "stablehlo.add")
TPU_BINARY(operator-, "stablehlo.subtract")
TPU_BINARY(operator*, "stablehlo.multiply")
TPU_BINARY(operator/, "stablehlo.divide")
TPU_BINARY(operator%, "stablehlo.remainder")
TPU_BINARY(operator&, "stablehlo.and")
TPU_BINARY(operator|, "stablehlo.or")
TPU_BINARY(operator^, "stablehlo.xor")
TPU_BINARY(operator<<, "stablehlo.shift_left")
TPU_BINARY(ShiftRightArithmetic, "stablehlo.shift_right_arithmetic")
TPU_BINARY(ShiftRightLogical, "stablehlo.shift_right_logical")
TPU_BINARY(Atan2, "stablehlo.atan2")
TPU_BINARY(Maximum, "stablehlo.maximum")
TPU_BINARY(Minimum, "stablehlo.minimum")
TPU_BINARY(Pow, "stablehlo.power")
TPU_BINARY(NextAfter, "chlo.next_after")

// C++20 expects == and != to return bool, so Equal and NotEqual are named functions.
TPU_COMPARE(Equal, "EQ")
TPU_COMPARE(NotEqual, "NE")
TPU_COMPARE(operator<, "LT")
TPU_COMPARE(operator<=, "LE")
TPU_COMPARE(operator>, "GT")
TPU_COMPARE(operator>=, "GE")

#undef TPU_UNARY
#undef TPU_BINARY
#undef TPU_COMPARE

// Returns the correctly rounded `a / b`. Newer releases of XLA turn a plain division by a broadcast
// value into a product with its reciprocal, so that 41 * k / 41 can come out just below k. They
// still do so if `b` is a broadcast and an earlier kernel has made `a` by a broadcast. Only a
// divisor that depends on an iota would prevent that, and an iota can make a division three times
// as slow.
Value ExactDivide(const Value& a, const Value& b);

}  // namespace torch_tpu::hlo
