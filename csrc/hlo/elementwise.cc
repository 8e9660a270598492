#include "hlo/elementwise.h"

#include "hlo/float8.h"
#include "hlo/shape.h"
#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

Values Align(const Operand& a, const Operand& b) {
  Values pair = {a.AsValueLike(b), b.AsValueLike(a)};
  TORCH_CHECK(pair[0].dtype() == pair[1].dtype(), "expected one dtype, got ", pair[0].dtype(),
              " and ", pair[1].dtype());
  return Broadcast(pair);
}

int64_t Bits(DType dtype) { return 8 * static_cast<int64_t>(c10::elementSize(dtype)); }

Value Map(std::string_view op, const Values& operands, DType result, std::string attributes = "") {
  return Emit(op, operands, {operands[0].shape(), result}, {std::move(attributes), Elementwise{}});
}

Value ComponentOf(std::string_view op, const Value& x) {
  return Map(op, {x}, c10::toRealValueType(x.dtype()));
}

// If `x` is a broadcast, returns it with a length of 1 in each dimension that only repeats
// elements.
Value WithoutRepeats(const Value& x) {
  const Instruction* source = Function::Current().FindInstruction(x);
  if (source && source->op == "stablehlo.convert") {
    Value small = WithoutRepeats(Value(source->operands[0]));
    return small.shape() == x.shape() ? x : Map("stablehlo.convert", {small}, x.dtype());
  }
  if (!source || source->op != "stablehlo.broadcast_in_dim") return x;
  Value operand = source->operands[0];
  auto dims = std::any_cast<Dims>(source->attributes.details);
  Dims shape(x.rank(), 1);
  for (int64_t i = 0; i < operand.rank(); ++i) shape[dims[i]] = operand.size(i);
  return BroadcastInDim(operand, shape, dims);
}

}  // namespace

bool IsFloat(const Value& x) { return c10::isFloatingType(x.dtype()); }
bool IsComplex(const Value& x) { return c10::isComplexType(x.dtype()); }
bool IsInteger(const Value& x) { return c10::isIntegralType(x.dtype(), /*includeBool=*/false); }
bool IsBool(const Value& x) { return x.dtype() == DType::Bool; }

Value Constant(const c10::Scalar& number, DType dtype, const Dims& shape) {
  ElementBytes bytes = Encode(number, dtype);
  return BroadcastTo(Literal({{}, dtype}, {bytes.data(), c10::elementSize(dtype)}), shape);
}

Value FullLike(const Value& x, const c10::Scalar& number) {
  return Constant(number, x.dtype(), x.shape());
}

Value Literal(const Type& type, std::string_view bytes) {
  // Padding can turn a table up to this size into an argument, and needs its bytes for that.
  constexpr size_t kMostTableBytes = size_t{1} << 20;
  if (type.bytes() == 0) return Constant(0, type.dtype, type.shape);
  Attributes attributes{syntax::Fields({{"value", syntax::Literal(type, bytes)}})};
  if (type.shape.empty()) {
    ElementBytes element{};
    bytes.copy(element.data(), element.size());
    attributes.details = element;
  } else if (bytes.size() <= kMostTableBytes) {
    attributes.details = std::string(bytes);
  }
  return Emit("stablehlo.constant", {}, type, std::move(attributes));
}

Value Vector(const std::vector<double>& numbers, DType dtype) {
  std::string bytes;
  for (double number : numbers) bytes.append(Encode(number, dtype).data(), c10::elementSize(dtype));
  return Literal({{std::ssize(numbers)}, dtype}, bytes);
}

Value Lowest(DType dtype) {
  if (c10::isFloatingType(dtype)) return Constant(-kInfinity, dtype);
  if (!c10::isSignedType(dtype)) return Constant(0, dtype);
  return Constant(std::numeric_limits<int64_t>::min() >> (64 - Bits(dtype)), dtype);
}

Value Highest(DType dtype) {
  if (c10::isFloatingType(dtype)) return Constant(kInfinity, dtype);
  if (!c10::isSignedType(dtype)) return Constant(-1, dtype);
  return Constant(std::numeric_limits<int64_t>::max() >> (64 - Bits(dtype)), dtype);
}

double Largest(DType dtype) {
  if (dtype == DType::Half) return std::numeric_limits<c10::Half>::max();
  if (dtype == DType::BFloat16) return std::numeric_limits<c10::BFloat16>::max();
  if (dtype == DType::Float) return std::numeric_limits<float>::max();
  return std::numeric_limits<double>::max();
}

double Epsilon(DType dtype) {
  if (c10::toRealValueType(dtype) == DType::Double) return std::numeric_limits<double>::epsilon();
  return std::numeric_limits<float>::epsilon();
}

Value Operand::AsValueLike(const Operand& other) const {
  if (value_.defined()) return value_;
  TORCH_CHECK(other.value_.defined(), "an operand is missing");
  return Constant(number_, other.value_.dtype());
}

Value Convert(const Value& x, DType dtype, Overflow overflow) {
  Function& function = Function::Current();
  if (const Parameter* from = function.FindParameter(x); from && from->runtime_scalar) {
    Value number = function.AddParameter({{{}, dtype}, from->source, overflow});
    // Return a value that is not itself a parameter. A second conversion then starts from this
    // rounded value, and not from the host's original.
    return Map("stablehlo.convert", {number}, dtype);
  }
  if (x.dtype() == dtype) return {.id = x.id, .type = x.type};
  if (x.dtype() == DType::Float8_e8m0fnu) return Convert(ExponentToFloat(x), dtype);
  if (c10::isFloat8Type(dtype)) return ToFloat8(Convert(x, DType::Float), dtype);
  if (dtype == DType::Bool) return NotEqual(x, 0);
  if (c10::isComplexType(dtype)) {
    DType part = c10::toRealValueType(dtype);
    return Complex(Convert(Real(x), part), Convert(Imag(x), part));
  }
  if (IsComplex(x)) return Convert(Real(x), dtype);
  // XLA saturates a float that overflows a narrow integer, while the CPU wraps around. Going
  // through int32 wraps too.
  if (IsFloat(x) && c10::isIntegralType(dtype, false) && Bits(dtype) < 32) {
    return Convert(Convert(x, DType::Int), dtype);
  }
  return Map("stablehlo.convert", {x}, dtype);
}

Value Bitcast(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Dims shape = x.shape();
  if (Bits(dtype) < Bits(x.dtype())) shape.push_back(Bits(x.dtype()) / Bits(dtype));
  if (Bits(dtype) > Bits(x.dtype())) shape.pop_back();
  return Emit("stablehlo.bitcast_convert", {x}, {shape, dtype});
}

Value Unary(std::string_view op, const Value& x) { return Map(op, {x}, x.dtype()); }

Value Binary(std::string_view op, const Operand& a, const Operand& b) {
  Values pair = Align(a, b);
  return Map(op, pair, pair[0].dtype());
}

Value Compare(std::string_view direction, const Operand& a, const Operand& b) {
  Values pair = Align(a, b);
  if (pair[0].dtype() == DType::Float8_e8m0fnu) {
    return Compare(direction, ExponentToFloat(pair[0]), ExponentToFloat(pair[1]));
  }
  constexpr std::string_view kKind = "comparison_direction";
  std::vector<std::pair<std::string_view, std::string>> fields;
  // Without this attribute, XLA compares two constants as if they were unsigned.
  if (IsInteger(pair[0]) && c10::isSignedType(pair[0].dtype()))
    fields.emplace_back("compare_type", syntax::Enum("comparison_type", "SIGNED"));
  fields.emplace_back(kKind, syntax::Enum(kKind, direction));
  return Map("stablehlo.compare", pair, DType::Bool, syntax::Fields(fields));
}

Value Select(const Value& condition, const Operand& if_true, const Operand& if_false) {
  TORCH_CHECK(IsBool(condition), "expected a boolean condition, got ", condition.dtype());
  Values pair = Align(if_true, if_false);
  Values all = Broadcast({condition, pair[0], pair[1]});
  return Map("stablehlo.select", all, all[1].dtype());
}

Value Complex(const Value& real, const Value& imag) {
  Values pair = Align(real, imag);
  return Map("stablehlo.complex", pair, c10::toComplexType(real.dtype()));
}

Value Real(const Value& x) { return IsComplex(x) ? ComponentOf("stablehlo.real", x) : x; }

Value Imag(const Value& x) {
  return IsComplex(x) ? ComponentOf("stablehlo.imag", x) : FullLike(x, 0);
}

Value Conj(const Value& x) { return IsComplex(x) ? Complex(Real(x), -Imag(x)) : x; }

Value Abs(const Value& x) {
  return c10::isSignedType(x.dtype()) ? ComponentOf("stablehlo.abs", x) : x;
}

Value IsNan(const Value& x) { return NotEqual(x, x); }

Value IsInf(const Value& x) {
  if (IsComplex(x)) return IsInf(Real(x)) | IsInf(Imag(x));
  return IsFloat(x) ? Equal(Abs(x), kInfinity) : Constant(false, DType::Bool, x.shape());
}

Value SignBit(const Value& x) {
  // A TPU emulates float64, so it cannot bitcast one. Narrowing to float32 keeps the sign.
  return (IsFloat(x) ? Bitcast(Convert(x, DType::Float), DType::Int) : x) < 0;
}

// XLA's erf levels off just short of 1, and multiplying by a large factor magnifies that error.
Value Erf(const Value& x) {
  // Beyond this limit, the true value rounds to 1.
  double limit = x.dtype() == DType::Double ? 5.93 : 3.92;
  return Select(x > limit, 1, Select(x < -limit, -1, Unary("chlo.erf", x)));
}

Value Clamp(const Value& x, const Operand& low, const Operand& high) {
  return Minimum(Maximum(x, low), high);
}

Value ExactDivide(const Value& a, const Value& b) {
  if (!IsFloat(a) || (a.rank() == 0 && b.rank() == 0)) return a / b;
  // XLA would see that a select between broadcasts is a broadcast too, so the division goes first.
  Value dividend = WithoutRepeats(a);
  // The divisor now depends on each element of the dividend. Where that is NaN, so is the quotient.
  Value divisor = Select(Equal(dividend, dividend), WithoutRepeats(b), kNan);
  return BroadcastTo(dividend / divisor, BroadcastShapes(a.shape(), b.shape()));
}

}  // namespace torch_tpu::hlo
