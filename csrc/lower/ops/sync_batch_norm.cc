// The steps of SyncBatchNorm, between which the ranks exchange statistics. The statistics are
// float32 or wider.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

Dims AllButChannels(const Value& x) {
  TPU_REQUIRE(x.rank() >= 2);
  return OtherDims({1}, x.rank());
}

Value PerChannel(const Value& vector, const Value& x) {
  return Along(Convert(vector, WideDType(x.dtype())), 1, x.rank());
}

Value Centered(const Value& x, const Value& mean) { return Widen(x) - PerChannel(mean, x); }

Value Gain(const Value& x, const Value& rstd, const Optional& weight) {
  return weight ? PerChannel(rstd, x) * PerChannel(*weight, x) : PerChannel(rstd, x);
}

Values Statistics(const Value& x, double eps) {
  Value mean = Flatten(StableMean(Widen(x), AllButChannels(x)));
  return {mean, Rsqrt(Mean(Square(Centered(x, mean)), AllButChannels(x)) + eps)};
}

// `means` and `rstds` have a row for each rank.
Values CombineStatistics(Unused /*x*/, const Value& means, const Value& rstds,
                         const Optional& running_mean, const Optional& running_variance,
                         const RuntimeScalar& momentum, double eps, const Value& counts) {
  Value sizes = Unsqueeze(Convert(counts, means.dtype()), 1);
  Value total = Sum(sizes, {0});
  // Average the differences from one rank's mean, so that the result is exact if all ranks have the
  // same mean.
  Value pivot = Max(Select(sizes > 0, means, -kInfinity), {0});
  Value mean = pivot + Sum(Select(sizes > 0, (means - pivot) * sizes, 0), {0}) / total;
  Value spreads = Select(sizes > 0, 1 / Square(rstds) - eps + Square(means - mean), 0);
  Value squares = Sum(spreads * sizes, {0});
  auto blend = [&](const Optional& running, const Value& latest) {
    Value share = Convert(momentum, latest.dtype());
    return running ? (1 - share) * Convert(*running, latest.dtype()) + share * latest : Value{};
  };
  return {mean, Rsqrt(squares / total + eps), blend(running_mean, mean),
          blend(running_variance, squares / (total - 1))};
}

Value Normalize(const Value& x, const Optional& weight, const Optional& bias, const Value& mean,
                const Value& rstd) {
  Value y = Centered(x, mean) * Gain(x, rstd, weight);
  return Convert(bias ? y + PerChannel(*bias, x) : y, x.dtype());
}

// Returns sum(grad) and sum(grad * (x - mean)), which the ranks then all-reduce, and the gradients
// of the weight and the bias.
Values GradientSums(const Value& grad, const Value& x, const Value& mean, const Value& rstd,
                    const Optional& weight, bool of_input, bool of_weight, bool of_bias) {
  Value plain = Sum(Widen(grad), AllButChannels(x));
  Value centered = Sum(Widen(grad) * Centered(x, mean), AllButChannels(x));
  DType dtype = weight ? weight->dtype() : plain.dtype();
  return {of_input ? plain : Value{}, of_input ? centered : Value{},
          of_weight ? Convert(centered * rstd, dtype) : Value{},
          of_bias ? Convert(plain, dtype) : Value{}};
}

Value InputGradient(const Value& grad, const Value& x, const Value& mean, const Value& rstd,
                    const Optional& weight, const Value& plain, const Value& centered,
                    const Value& counts) {
  Value total = Sum(Convert(counts, plain.dtype()), AllDims(counts));
  Value along = Centered(x, mean) * PerChannel(centered / total * Square(rstd), x);
  return Convert((Widen(grad) - PerChannel(plain / total, x) - along) * Gain(x, rstd, weight),
                 x.dtype());
}

const Table kOps = {
    {"batch_norm_stats", kFloats, Statistics},
    {"batch_norm_gather_stats_with_counts", kFloats, CombineStatistics, {.hidden_writes = {3, 4}}},
    {"batch_norm_elemt", kFloats, Normalize, {.strides = Strides::kMemoryFormat}},
    {"batch_norm_backward_reduce", kFloats, GradientSums},
    {"batch_norm_backward_elemt", kFloats, InputGradient, {.strides = Strides::kMemoryFormat}},
};

}  // namespace
}  // namespace torch_tpu::lower
