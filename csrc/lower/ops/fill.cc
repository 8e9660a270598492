// Ops that make values from nothing. PyTorch's factories allocate, and then call these.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Value Fill(const Value& self, const Value& value) {
  TPU_REQUIRE(value.rank() == 0);
  return BroadcastTo(Convert(value, self.dtype(), Overflow::kRaise), self.shape());
}

Value Ramp(const Value& self, const RuntimeScalar& start, const RuntimeScalar& step) {
  DType dtype = WideDType(self.dtype());
  Value positions = Convert(Iota({self.numel()}, 0, IndexDType(self.numel())), dtype);
  return Reshape(Convert(start, dtype) + positions * Convert(step, dtype), self.shape());
}

// Converts `vector` for `out`. PyTorch keeps the shape of `out` if its number of elements is right.
Value Into(const Value& out, const Value& vector) {
  Value result = Convert(vector, out.dtype());
  return out.numel() == result.numel() ? Reshape(result, out.shape()) : result;
}

Value Linspace(const RuntimeScalar& start, const RuntimeScalar& end, int64_t steps,
               const Value& out) {
  TPU_REQUIRE(IsComplex(out) || !(IsComplex(start) || IsComplex(end)));
  DType dtype = IsInteger(out) ? DType::Double : WideDType(out.dtype());
  auto bound = [&](const Value& x) { return Convert(Convert(x, out.dtype()), dtype); };
  return Into(out, EvenlySpaced(bound(start), bound(end), steps));
}

Value Logspace(const RuntimeScalar& start, const RuntimeScalar& end, int64_t steps, double base,
               const Value& out) {
  TPU_REQUIRE(IsComplex(out) || !(IsComplex(start) || IsComplex(end)));
  // The power magnifies any rounding error in the exponent, so compute in double precision.
  DType dtype = IsComplex(out) ? DType::ComplexDouble : DType::Double;
  auto bound = [&](const Value& x) { return Convert(Convert(x, out.dtype()), dtype); };
  Value exponents =
      steps == 1 ? Flatten(Convert(start, dtype)) : EvenlySpaced(bound(start), bound(end), steps);
  return Into(out, Pow(base, exponents));
}

Value Eye(int64_t rows, int64_t columns, const Value& out) {
  return Convert(Equal(Iota({rows, columns}, 0), Iota({rows, columns}, 1)), out.dtype());
}

const Traits kFills = {.writes_expanded = true, .takes_complex32 = true};

const Table kOps = {
    {"fill_.Scalar fill_.Tensor", kStorable, Fill, kFills},
    {"zero_", kStorable, [](Value self) { return FullLike(self, 0); }, kFills},
    {"ramp_(Tensor(a!) self, Scalar start, Scalar step) -> Tensor(a!)", kReals, Ramp},
    {"linspace.out", kNumbers, Linspace},
    {"logspace.out", kNumbers, Logspace},
    {"eye.m_out", kStorable, Eye},
    {"eye.out", kStorable, [](int64_t size, Value out) { return Eye(size, size, out); }},
};

}  // namespace
}  // namespace torch_tpu::lower
