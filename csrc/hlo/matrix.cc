#include "hlo/matrix.h"

#include <algorithm>

#include "hlo/shape.h"
#include "hlo/syntax.h"

namespace torch_tpu::hlo {
namespace {

using syntax::Boolean;
using syntax::Fields;
using syntax::String;

// Emits a custom call. XLA expands the targets used in this file into plain ops, on any backend.
Values CustomCall(const std::string& target, const Values& operands,
                  const std::vector<Type>& results, const std::string& config = "") {
  return Function::Current().Emit(
      "stablehlo.custom_call", operands, results,
      {Fields({{"call_target_name", String(target)}, {"backend_config", String(config)}})});
}

Dims DiagonalShape(const Value& a) {
  Dims rows = Pick(a.shape(), Range(0, a.rank() - 1));
  return WithSize(rows, -1, std::min(a.size(-2), a.size(-1)));
}

}  // namespace

Value Cholesky(const Value& a) {
  if (a.numel() == 0) return a;
  return Emit("stablehlo.cholesky", {a}, a.type, {Fields({{"lower", Boolean(true)}})});
}

Value TriangularSolve(const Value& a, const Triangle& triangle, const Value& b) {
  TORCH_CHECK(a.dtype() == b.dtype() && a.shape() == WithSize(b.shape(), -1, b.size(-2)),
              "cannot solve ", syntax::TypeName(a.type), " for ", syntax::TypeName(b.type));
  if (b.numel() == 0) return b;
  std::string transpose = syntax::Enum("transpose", triangle.adjoint ? "ADJOINT" : "NO_TRANSPOSE");
  return Emit("stablehlo.triangular_solve", {a, b}, b.type,
              {Fields({{"left_side", Boolean(true)},
                       {"lower", Boolean(triangle.lower)},
                       {"unit_diagonal", Boolean(triangle.unit_diagonal)},
                       {"transpose_a", transpose}})});
}

Values Householder(const Value& a) {
  if (a.numel() == 0) return {a, Reshape(a, DiagonalShape(a))};
  return CustomCall("Qr", {a}, {a.type, {DiagonalShape(a), a.dtype()}});
}

Value HouseholderProduct(const Value& vectors, const Value& scales) {
  return CustomCall("ProductOfElementaryHouseholderReflectors", {vectors, scales},
                    {vectors.type})[0];
}

Values Eigh(const Value& a, double tolerance) {
  constexpr int kMaxSweeps = 100;
  Type values{DiagonalShape(a), c10::toRealValueType(a.dtype())};
  // The leading "1,1" asks for the lower triangle and for sorted eigenvalues.
  return CustomCall("Eigh", {a}, {a.type, values}, c10::str("1,1,", kMaxSweeps, ",", tolerance));
}

Value Fft(std::string_view kind, const Value& x, int64_t length) {
  Type result = x.type;
  if (kind == "RFFT") {
    result = {WithSize(x.shape(), -1, length / 2 + 1), c10::toComplexType(x.dtype())};
  } else if (kind == "IRFFT") {
    result = {WithSize(x.shape(), -1, length), c10::toRealValueType(x.dtype())};
  }
  return Emit("stablehlo.fft", {x}, result,
              {Fields({{"fft_type", syntax::Enum("fft_type", kind)},
                       {"fft_length", syntax::Array({length})}})});
}

}  // namespace torch_tpu::hlo
