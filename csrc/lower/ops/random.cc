// Random numbers, drawn on the device.

#include <cmath>
#include <numbers>

#include "lower/common.h"
#include "lower/draw.h"

namespace torch_tpu::lower {
namespace {

// The bits of a float's significand, the implicit one included.
int Digits(DType dtype) {
  if (dtype == DType::BFloat16) return 8;
  if (dtype == DType::Half) return 11;
  return dtype == DType::Float ? 24 : 53;
}

Value Uniform(const Value& self, double low, double high) {
  if (IsComplex(self))
    return Complex(Uniform(Real(self), low, high), Uniform(Real(self), low, high));
  TPU_REQUIRE(low <= high && high - low <= Largest(self.dtype()));
  Value unit = DrawFraction(self.shape(), WideDType(self.dtype()), Digits(self.dtype()));
  Value x = Convert(unit * (high - low) + low, self.dtype());
  return Select(Equal(x, high), low, x);  // Rounding can reach `high`, which is excluded.
}

Value OpenUniform(const Value& like) { return DrawOpenUniform(like.shape(), like.dtype()); }

Value Normal(const Value& self, double mean, double deviation) {
  TPU_REQUIRE(deviation >= 0);
  return DrawNormal(self.shape(), self.dtype()) * deviation + mean;
}

Value NormalAround(const Value& mean, const Value& deviation) {
  CheckAll(deviation >= 0, "normal expects all elements of std >= 0.0");
  DType dtype = mean.weak ? deviation.dtype() : mean.dtype();
  Value noise = DrawNormal(BroadcastShapes(mean.shape(), deviation.shape()), dtype);
  return Convert(noise * Convert(deviation, noise.dtype()) + Convert(mean, noise.dtype()), dtype);
}

Value Bernoulli(const Value& self, const Value& probability) {
  RequireDType(probability.dtype(), kFloats);
  Value p = BroadcastTo(Widen(probability), self.shape());
  CheckAll((p >= 0) & (p <= 1), "probabilities must be between 0 and 1");
  return Convert(DrawFraction(self.shape(), p.dtype(), Digits(p.dtype())) < p, self.dtype());
}

Value BernoulliMask(const Dims& shape, double p) {
  TPU_REQUIRE(p >= 0 && p <= 1);
  return DrawFraction(shape, DType::Float, Digits(DType::Float)) < p;
}

Value Coin(const Value& self, const RuntimeScalar& p) {
  return DrawFraction(self.shape(), DType::Float, Digits(DType::Float)) < Convert(p, DType::Float);
}

Values Dropout(const Value& x, double p, std::optional<bool> training) {
  if (!training.value_or(true)) return {x, Constant(true, DType::Bool, x.shape())};
  Value kept = BernoulliMask(x.shape(), 1 - p);
  Value scale = Convert(kept, WideDType(x.dtype())) * (p == 1 ? 0 : 1 / (1 - p));
  return {Convert(Widen(x) * scale, x.dtype()), kept};
}

// Returns the greatest integer up to which the dtype represents every integer exactly.
int64_t GreatestWhole(DType dtype) {
  if (dtype == DType::Bool) return 1;
  if (c10::isFloatingType(dtype)) return int64_t{1} << Digits(dtype);
  uint64_t bits = 8 * c10::elementSize(dtype) - c10::isSignedType(dtype);
  return static_cast<int64_t>((uint64_t{1} << bits) - 1);
}

Value Integers(const Value& self, int64_t low, std::optional<int64_t> end) {
  TPU_REQUIRE(!end || low < *end);
  int64_t greatest = GreatestWhole(self.dtype());
  int64_t high = end ? *end - 1 : greatest;
  TPU_REQUIRE(IsFloat(self) ||
              (high <= greatest && low >= (c10::isSignedType(self.dtype()) ? ~greatest : 0)));
  // The count wraps to zero if the range has all 2^64 values.
  uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low) + 1;
  // For a range of up to 2^16 values, 32 bits keep the modulo bias within one part in 65,536.
  bool is_narrow = count > 0 && count <= (1 << 16);
  Value bits = DrawBits(self.shape(), is_narrow ? DType::UInt32 : DType::UInt64);
  return Convert(Convert(count == 0 ? bits : bits % count, DType::Long) + low, self.dtype());
}

Value Permutation(int64_t count, Unused /*generator*/, const Value& out) {
  TPU_REQUIRE(count >= 0 && count - 1 <= GreatestWhole(out.dtype()));
  // Sort by random keys. Equal keys keep their order, which is a bias, so a second round makes a
  // tie 2^32 times less likely.
  Value order = Iota({count}, 0, IndexDType(count));
  for (int round = 0; round < 2; ++round)
    order = Sort({DrawBits({count}), order}, 0, std::less<>())[1];
  return Convert(order, out.dtype());
}

Value Multinomial(const Value& self, int64_t count, bool replacement) {
  TPU_REQUIRE((self.rank() == 1 || self.rank() == 2) && count > 0 && self.size(-1) > 0);
  TPU_REQUIRE(replacement || count <= self.size(-1));
  Value weights = Widen(self);
  Dims last = {weights.rank() - 1};
  CheckAll((weights >= 0) & (weights < kInfinity),
           "probability tensor contains either `inf`, `nan` or element < 0");
  CheckAll(Max(weights, last) > 0, "invalid multinomial distribution (sum of probabilities <= 0)");
  if (!replacement || count == 1) {
    // The Gumbel top-k trick: add Gumbel noise to the log weights, and take the greatest.
    Value speeds = Log(weights) - Log(-Log(OpenUniform(weights)));
    return Convert(TopK(Convert(speeds, DType::Float), count)[1], DType::Long);
  }
  // A parallel cumulative sum is not monotonic, so rounding could give a category of zero weight a
  // small chance. The running maximum prevents that.
  Value totals = Scan(Select(weights > 0, Cumsum(weights, -1), 0), ZeroOf(weights), -1, Maximum);
  Value points = DrawOpenUniform(WithSize(weights.shape(), -1, count), weights.dtype());
  return Convert(InsertionPoints(totals, points * Max(totals, last, kKeepDims), false),
                 DType::Long);
}

// The second result is the slope that each element got.
Values RandomRelu(const Value& x, const Value& noise, double low, double high, bool training) {
  if (!training)
    return {Convert(Select(x > 0, Widen(x), Widen(x) * ((low + high) / 2)), x.dtype()), {}};
  Value slopes = Select(x <= 0, Uniform(x, low, high), 1);
  return {x * slopes, Reshape(slopes, noise.shape())};
}

const Table kOps = {
    {"uniform_", kInexact, Uniform},
    {"normal_", kInexact, Normal},
    {"normal.Tensor_Tensor normal.float_Tensor", kFloats, NormalAround},
    {"normal.Tensor_float", kInexact,
     [](Value mean, double deviation) {
       return Convert(Widen(mean) + Normal(mean, 0, deviation), mean.dtype());
     }},
    {"log_normal_", kFloats,
     [](Value self, double mean, double deviation) {
       TPU_REQUIRE(deviation > 0);
       return Exp(Normal(self, mean, deviation));
     }},
    {"exponential_", kFloats,
     [](Value self, double rate) {
       TPU_REQUIRE(rate > 0);
       return -Log(OpenUniform(self)) / rate;
     }},
    {"cauchy_", kFloats,
     [](Value self, double median, double scale) {
       TPU_REQUIRE(scale > 0);
       return median + scale * Tan(std::numbers::pi * (OpenUniform(self) - 0.5));
     }},
    {"geometric_", kReals,
     [](Value self, double p) {
       TPU_REQUIRE(p > 0 && p < 1);
       return Convert(Ceil(Log(DrawOpenUniform(self.shape(), DType::Float)) / std::log1p(-p)),
                      self.dtype());
     }},
    {"coin_(Tensor(a!) self, Scalar p, Generator? generator) -> Tensor(a!)", kOrdered, Coin},
    {"bernoulli_.Tensor", kOrdered, Bernoulli},
    {"bernoulli", kFloats, [](Value p) { return Bernoulli(p, p); }},
    {"native_dropout", kFloats, Dropout, {.strides = Strides::kLikeFirst}},
    FloatPointwise("native_dropout_backward", kFloats,
                   [](Value grad, Value kept, double scale) { return grad * kept * scale; }),
    {"random_.from", kOrdered, Integers},
    {"random_.to", kOrdered, [](Value self, int64_t end) { return Integers(self, 0, end); }},
    {"random_", kOrdered, [](Value self) { return Integers(self, 0, std::nullopt); }},
    {"randperm.generator_out", kReals, Permutation},
    {"multinomial", kFloats, Multinomial},
    {"rrelu_with_noise", kFloats, RandomRelu, {.strides = Strides::kLikeFirst}},
};

}  // namespace
}  // namespace torch_tpu::lower
