// Distributions whose sampling needs a loop.

#include "lower/common.h"
#include "lower/draw.h"

namespace torch_tpu::lower {
namespace {

Value Any(const Value& x) { return Max(x, AllDims(x)); }

// Draws from gamma distributions by Marsaglia and Tsang's rejection method. The shape parameter
// must be at least 1.
Value LargeGamma(const Value& shape) {
  Value d = shape - 1.0 / 3;
  auto attempt = [&](const Values& state) -> Values {
    Value x = DrawNormal(d.shape(), d.dtype());
    Value step = x * Rsqrt(9 * d);
    // `excess` is (1 + step)^3 - 1, in a form that keeps its digits when the shape is large.
    Value excess = step * (3 + step * (3 + step));
    Value bound = 0.5 * x * x + d * (Log1p(excess) - excess);
    Value accepted = state[1] & (Log(DrawOpenUniform(d.shape(), d.dtype())) < bound);
    return {Select(accepted, d + d * excess, state[0]), state[1] & ~accepted};
  };
  return WhileDrawing(
      {d, d < kInfinity}, [](const Values& state) { return Any(state[1]); }, attempt)[0];
}

// Returns the logarithm of a gamma sample, because the sample itself underflows for a small shape.
Value LogGamma(const Value& self) {
  Value shape = Widen(self);
  CheckAll(shape >= 0, "concentrations must not be negative");
  Value shrinking = Log(DrawOpenUniform(shape.shape(), shape.dtype())) / shape;
  return Log(LargeGamma(Select(shape < 1, shape + 1, shape))) + Select(shape < 1, shrinking, 0);
}

double Tiniest(DType dtype) {
  return dtype == DType::Half ? 0x1p-14 : std::numeric_limits<float>::min();
}

double GreatestBelowOne(DType dtype) {
  if (dtype == DType::BFloat16) return 1 - 0x1p-8;
  return dtype == DType::Half ? 1 - 0x1p-11 : 1 - Epsilon(dtype) / 2;
}

Value Gamma(const Value& shape) {
  return Convert(Maximum(Exp(LogGamma(shape)), Tiniest(shape.dtype())), shape.dtype());
}

Value Dirichlet(const Value& shape) {
  Value logs = LogGamma(shape);
  Dims last = ReducedDims(logs, Dims{-1});
  Value parts = Exp(logs - Max(logs, last, kKeepDims));
  DType dtype = shape.dtype();
  Value shares = parts / Sum(parts, last, kKeepDims);
  return Convert(Clamp(shares, Tiniest(dtype), GreatestBelowOne(dtype)), dtype);
}

// Think of each trial as a uniform number that succeeds if it is below p. Their median has a beta
// distribution, so drawing it decides half of the trials at once. The loop repeats on the rest.
Value Binomial(const Value& trials, const Value& probability) {
  auto halve = [](const Values& state) -> Values {
    const Value &successes = state[0], &left = state[1], &p = state[2];
    Value rank = Floor(left / 2) + 1;
    Value gammas = LargeGamma(Maximum(Stack({rank, left + 1 - rank}, 0), 1));
    Value median = At(gammas, 0, 0) / Sum(gammas, {0});
    Value succeeds = (left >= 1) & ((median < p) | (p >= 1));
    return {Select(succeeds, successes + rank, successes), Select(succeeds, left - rank, rank - 1),
            Select(p >= 1, 1, Select(succeeds, (p - median) / (1 - median), p / median))};
  };
  Value finite = Select(trials < kInfinity, Maximum(Floor(trials), 0), 0);
  return WhileDrawing(
      Broadcast({ZeroOf(trials), finite, probability}),
      [](const Values& state) { return Any(state[1] >= 1); }, halve)[0];
}

// Counts the arrivals of a unit-rate Poisson process up to time `rate`. Each step leaps ahead by
// many arrivals, whose total time has a gamma distribution. When a leap overshoots, a binomial draw
// decides how many of its arrivals were in time.
Value Poisson(const Value& self) {
  Value rate = Widen(self);
  Value is_valid = (rate >= 0) & (rate < kInfinity);
  CheckAll(is_valid, "invalid Poisson rate, expected rate to be non-negative");
  enum : uint8_t { kArrived, kTimeLeft, kLastLeap, kShare };
  auto leap = [](const Values& s) -> Values {
    Value count = Floor(s[kTimeLeft] * 0.875) + 1;
    Value time = LargeGamma(count);
    Value fits = time < s[kTimeLeft];
    Value overshoots = ~fits & (s[kTimeLeft] > 0);
    return {Select(fits, s[kArrived] + count, s[kArrived]), Select(fits, s[kTimeLeft] - time, 0),
            Select(overshoots, count, s[kLastLeap]),
            Select(overshoots, s[kTimeLeft] / time, s[kShare])};
  };
  Value zeros = FullLike(rate, 0);
  Values end = WhileDrawing(
      {zeros, Select(is_valid, rate, 0), zeros, zeros},
      [](const Values& s) { return Any(s[kTimeLeft] > 0); }, leap);
  return Convert(end[kArrived] + Binomial(end[kLastLeap] - 1, end[kShare]), self.dtype());
}

const Table kOps = {
    {"_standard_gamma", kFloats, Gamma},
    ExactPointwise("_sample_dirichlet", kFloats, Dirichlet),
    Pointwise("binomial", kFloats, Binomial),
    {"poisson", kFloats, Poisson},
};

}  // namespace
}  // namespace torch_tpu::lower
