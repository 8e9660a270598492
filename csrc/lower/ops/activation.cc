// Activation functions and their derivatives.

#include <numbers>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kGeluCubic = 0.044715;

Value GeluTanh(const Value& x) { return Tanh(sqrt2 * inv_sqrtpi * (x + kGeluCubic * x * x * x)); }

Value NormalCdf(const Value& x) { return 0.5 * (1 + Erf(x * (1 / sqrt2))); }

bool UsesTanh(const std::string& approximate) {
  TPU_REQUIRE(approximate == "none" || approximate == "tanh");
  return approximate == "tanh";
}

Value Gelu(const Value& x, const std::string& approximate) {
  return UsesTanh(approximate) ? 0.5 * x * (1 + GeluTanh(x)) : x * NormalCdf(x);
}

Value GeluBackward(const Value& grad, const Value& x, const std::string& approximate) {
  if (!UsesTanh(approximate)) {
    return grad * (NormalCdf(x) + x * Exp(-0.5 * x * x) * (inv_sqrtpi / sqrt2));
  }
  Value tanh = GeluTanh(x);
  Value inner_slope = sqrt2 * inv_sqrtpi * (1 + 3 * kGeluCubic * x * x);
  return grad * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * inner_slope);
}

Value SiluBackward(const Value& grad, const Value& x) {
  Value sigmoid = Logistic(x);
  return grad * Conj(sigmoid * (1 + x * (1 - sigmoid)));
}

Value MishBackward(const Value& grad, const Value& x) {
  Value tanh = Tanh(Log1p(Exp(x)));
  return grad * (tanh + x * Logistic(x) * (1 - tanh * tanh));
}

Value Elu(const Value& x, const RuntimeScalar& alpha, const RuntimeScalar& scale,
          const RuntimeScalar& input_scale) {
  return scale * Select(x > 0, x, alpha * Expm1(x * input_scale));
}

Value EluBackward(const Value& grad, double alpha, double scale, double input_scale, bool is_result,
                  const Value& x) {
  Value below = is_result ? x + alpha * scale : alpha * scale * Exp(x * input_scale);
  return grad * Select(x <= 0, input_scale * below, scale);
}

Value Softplus(const Value& x, const RuntimeScalar& beta, const RuntimeScalar& threshold) {
  return Select(x * beta > threshold, x, Log1p(Exp(x * beta)) / beta);
}

Value SoftplusBackward(const Value& grad, const Value& x, const RuntimeScalar& beta,
                       const RuntimeScalar& threshold) {
  return Select(x * beta > threshold, grad, grad * Logistic(x * beta));
}

Value HardSigmoid(const Value& x) { return Clamp(x + 3, 0, 6) / 6; }

Value HardswishBackward(const Value& grad, const Value& x) {
  return Select(x <= -3, 0, Select(x < 3, grad * (x / 3 + 0.5), grad));
}

Value LeakyReluBackward(const Value& grad, const Value& x, double slope, bool is_result) {
  TPU_REQUIRE(!is_result || slope >= 0);
  return Select(x > 0, grad, grad * slope);
}

Value Softshrink(const Value& x, double lambda) { return x - Clamp(x, -lambda, lambda); }

// The second result is a scratch tensor that only the CPU's backward needs.
Values LogSigmoid(const Value& x) { return {Minimum(x, 0) - Log1p(Exp(-Abs(x))), Exp(-Abs(x))}; }

Values Halves(const Value& x, int64_t dim) {
  int64_t half = x.size(WrapDim(dim, x.rank())) / 2;
  TPU_REQUIRE(x.size(dim) == 2 * half);
  return {SliceDim(Widen(x), dim, 0, half), SliceDim(Widen(x), dim, half, 2 * half)};
}

Value Glu(const Value& x, int64_t dim) {
  Values halves = Halves(x, dim);
  return halves[0] * Logistic(halves[1]);
}

Value GluBackward(const Value& grad, const Value& x, int64_t dim) {
  Values halves = Halves(x, dim);
  Value gate = Logistic(halves[1]);
  Value first = Widen(grad) * gate;
  return Convert(Concat({first, first * halves[0] * (1 - gate)}, dim), x.dtype());
}

const Table kOps = {
    ExactPointwise("relu", kReals, [](Value x) { return Maximum(x, 0); }),
    ExactPointwise("threshold", kReals,
                   [](Value x, RuntimeScalar limit, RuntimeScalar value) {
                     return Select(x <= limit, value, x);
                   }),
    ExactPointwise("threshold_backward", kReals,
                   [](Value grad, Value x, double limit) { return Select(x <= limit, 0, grad); }),
    Pointwise("leaky_relu", kFloats,
              [](Value x, double slope) { return Select(x > 0, x, x * slope); }),
    Pointwise("leaky_relu_backward", kFloats, LeakyReluBackward),
    Pointwise("_prelu_kernel", kFloats,
              [](Value x, Value slope) { return Select(x > 0, x, x * slope); }),
    Pointwise("_prelu_kernel_backward", kFloats,
              [](Value grad, Value x, Value slope) -> Values {
                return {Select(x > 0, grad, grad * slope), Select(x > 0, 0, grad * x)};
              }),
    FloatPointwise("sigmoid", kInexact, Logistic),
    Pointwise("sigmoid_backward", kInexact,
              [](Value grad, Value y) { return grad * Conj((1 - y) * y); }),
    Pointwise("tanh_backward", kInexact,
              [](Value grad, Value y) { return grad * Conj(1 - y * y); }),
    Pointwise("gelu", kFloats, Gelu),
    Pointwise("gelu_backward", kFloats, GeluBackward),
    Pointwise("silu", kInexact, [](Value x) { return x * Logistic(x); }),
    Pointwise("silu_backward", kInexact, SiluBackward),
    Pointwise("mish", kFloats, [](Value x) { return x * Tanh(Log1p(Exp(x))); }),
    Pointwise("mish_backward", kFloats, MishBackward),
    Pointwise("elu", kFloats, Elu),
    Pointwise("elu_backward", kFloats, EluBackward),
    Pointwise("softplus", kFloats, Softplus),
    Pointwise("softplus_backward", kFloats, SoftplusBackward),
    Pointwise("log_sigmoid_forward", kFloats, LogSigmoid),
    Pointwise("log_sigmoid_backward", kFloats,
              [](Value grad, Value x) { return grad * Logistic(-x); }),
    ExactPointwise("hardtanh", kReals,
                   [](Value x, double low, double high) {
                     TPU_REQUIRE(c10::isSignedType(x.dtype()) || (low >= 0 && high >= 0));
                     return Clamp(x, low, high);
                   }),
    Pointwise("hardtanh_backward", kFloats,
              [](Value grad, Value x, double low, double high) {
                return Select((x <= low) | (x >= high), 0, grad);
              }),
    Pointwise("hardsigmoid", kFloats, HardSigmoid),
    Pointwise("hardsigmoid_backward", kFloats,
              [](Value grad, Value x) { return Select(Abs(x) < 3, grad / 6, 0); }),
    Pointwise("hardswish", kFloats, [](Value x) { return x * HardSigmoid(x); }),
    Pointwise("hardswish_backward", kFloats, HardswishBackward),
    ExactPointwise("hardshrink", kFloats,
                   [](Value x, RuntimeScalar lambda) { return Select(Abs(x) <= lambda, 0, x); }),
    Pointwise("softshrink", kFloats, Softshrink),
    ExactPointwise("hardshrink_backward softshrink_backward", kFloats,
                   [](Value grad, Value x, RuntimeScalar lambda) {
                     return Select(Abs(x) <= lambda, 0, grad);
                   }),
    {"glu", kFloats, Glu},
    {"glu_backward", kFloats, GluBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
