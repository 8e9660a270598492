// Layer, batch and group normalization: one computation over different dimensions.

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

struct Moments {
  Value mean;
  Value variance;
};

Moments MomentsOver(const Value& x, const Dims& dims) {
  Value mean = StableMean(x, dims);
  return {mean, Mean(Square(x - mean), dims, kKeepDims)};
}

// Reshapes a weight, a bias or a statistic to broadcast against `x`. A missing one becomes the
// constant `absent`.
Value BroadcastableParameter(const Optional& parameter, const Dims& shape, const Value& x,
                             double absent) {
  if (!parameter) return Constant(absent, x.dtype());
  TPU_REQUIRE(WideDType(parameter->dtype()) == x.dtype());
  return Reshape(Widen(*parameter), shape);
}

// As on the CPU, a 16-bit input with float32 parameters has float32 statistics.
DType ParameterDType(const Value& x, std::initializer_list<Optional> parameters) {
  for (const Optional& parameter : parameters) {
    if (parameter) return parameter->dtype();
  }
  return x.dtype();
}

struct Backward {
  Value grad, x, mean, rstd, weight;
  Dims parameter_shape;

  Value Normalized() const { return (x - mean) * rstd; }

  Value OfInput(const Dims& dims) const {
    Value scaled = grad * weight;
    Value normalized = Normalized();
    return rstd * (scaled - Mean(scaled, dims, kKeepDims) -
                   normalized * Mean(scaled * normalized, dims, kKeepDims));
  }

  Values All(const Value& of_input, const Type& input, const Type& parameter,
             const Dims& wanted) const {
    auto shaped = [](const Value& v, const Type& t) {
      return Reshape(Convert(v, t.dtype), t.shape);
    };
    Values grads = {shaped(of_input, input),
                    shaped(SumTo(grad * Normalized(), parameter_shape), parameter),
                    shaped(SumTo(grad, parameter_shape), parameter)};
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!wanted.at(i)) grads[i] = {};
    }
    return grads;
  }
};

Dims LayerDims(const Value& x, const Dims& shape) {
  TPU_REQUIRE(!shape.empty() && Trailing(x.shape(), std::ssize(shape)) == shape);
  return Range(x.rank() - std::ssize(shape), x.rank());
}

Values LayerNorm(const Value& self, const Dims& shape, const Optional& weight, const Optional& bias,
                 double eps) {
  TPU_REQUIRE((!weight || weight->shape() == shape) && (!bias || bias->shape() == shape));
  Value x = Widen(self);
  auto [mean, variance] = MomentsOver(x, LayerDims(x, shape));
  Value rstd = Rsqrt(variance + eps);
  Value y = (x - mean) * rstd * BroadcastableParameter(weight, shape, x, 1);
  if (bias) y = y + BroadcastableParameter(bias, shape, x, 0);
  if (Product(shape) == 0) mean = FullLike(mean, 0);
  DType statistics = ParameterDType(self, {weight, bias});
  return {Convert(y, self.dtype()), Convert(mean, statistics), Convert(rstd, statistics)};
}

Values LayerNormBackward(const Value& grad, const Value& self, const Dims& shape, const Value& mean,
                         const Value& rstd, const Optional& weight, const Optional& bias,
                         const Dims& wanted) {
  Value x = Widen(self);
  Backward backward{
      Widen(grad), x, Widen(mean), Widen(rstd), BroadcastableParameter(weight, shape, x, 1), shape};
  return backward.All(backward.OfInput(LayerDims(x, shape)), self.type,
                      {shape, ParameterDType(self, {weight, bias})}, wanted);
}

Dims ChannelShape(const Value& x) { return WithSize(Dims(x.rank(), 1), 1, x.size(1)); }

Value Blend(const Optional& running, const Value& latest, const RuntimeScalar& momentum) {
  if (!running) return {};
  Value share = Convert(momentum, latest.dtype());
  return (1 - share) * Widen(*running) + share * Flatten(latest);
}

Values BatchNorm(const Value& self, const Optional& weight, const Optional& bias,
                 const Optional& running_mean, const Optional& running_variance, bool training,
                 const RuntimeScalar& momentum, double eps) {
  TPU_REQUIRE(training ? self.numel() > 0 : running_mean && running_variance);
  Value x = Widen(self);
  Dims shape = ChannelShape(x);
  auto [mean, variance] = training ? MomentsOver(x, OtherDims({1}, x.rank()))
                                   : Moments{BroadcastableParameter(running_mean, shape, x, 0),
                                             BroadcastableParameter(running_variance, shape, x, 1)};
  Value rstd = Rsqrt(variance + eps);
  Value y = (x - mean) * (rstd * BroadcastableParameter(weight, shape, x, 1)) +
            BroadcastableParameter(bias, shape, x, 0);
  y = Convert(y, self.dtype());

  DType statistics = ParameterDType(self, {weight, bias, running_mean, running_variance});
  if (!training) return {y, Constant(0, statistics, {0}), Constant(0, statistics, {0}), {}, {}};
  double count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
  return {y, Convert(Flatten(mean), statistics), Convert(Flatten(rstd), statistics),
          Blend(running_mean, mean, momentum),
          Blend(running_variance, variance * (count / (count - 1)), momentum)};
}

Values BatchNormWithoutState(const Value& x, const Optional& weight, const Optional& bias,
                             bool training, const RuntimeScalar& momentum, double eps) {
  Values results = BatchNorm(x, weight, bias, {}, {}, training, momentum, eps);
  results.resize(3);
  return results;
}

// The op's fourth result is scratch space for cuDNN, and is empty here.
Values BatchNormWithUpdate(const Value& x, const Optional& weight, const Optional& bias,
                           const Value& mean, const Value& variance, const RuntimeScalar& momentum,
                           double eps) {
  Values results = BatchNorm(x, weight, bias, mean, variance, /*training=*/true, momentum, eps);
  results.insert(results.begin() + 3, Constant(0, DType::Byte, {0}));
  return results;
}

Values BatchNormBackward(const Value& grad, const Value& self, const Optional& weight,
                         const Optional& running_mean, const Optional& running_variance,
                         const Optional& saved_mean, const Optional& saved_rstd, bool training,
                         double eps, const Dims& wanted) {
  Value x = Widen(self);
  Dims shape = ChannelShape(x);
  Value mean = BroadcastableParameter(training ? saved_mean : running_mean, shape, x, 0);
  Value rstd = training ? BroadcastableParameter(saved_rstd, shape, x, 1)
                        : Rsqrt(BroadcastableParameter(running_variance, shape, x, 1) + eps);
  Value scale = BroadcastableParameter(weight, shape, x, 1);
  // The weight is constant within a channel, so it can be applied last. The gradients of the input,
  // the weight and the bias then share their sums.
  Backward backward{Widen(grad), x, mean, rstd, Constant(1, x.dtype()), shape};
  Value unscaled = training ? backward.OfInput(OtherDims({1}, x.rank())) : backward.grad * rstd;
  return backward.All(unscaled * scale, self.type,
                      {{x.size(1)}, ParameterDType(self, {weight, running_mean})}, wanted);
}

Values GroupNorm(const Value& self, const Optional& weight, const Optional& bias, int64_t batch,
                 int64_t channels, int64_t area, int64_t groups, double eps) {
  TPU_REQUIRE(groups > 0 && channels % groups == 0);
  Dims shape = {groups, channels / groups, 1};
  Value x = Reshape(Widen(self), {batch, groups, channels / groups, area});
  auto [mean, variance] = MomentsOver(x, {2, 3});
  Value rstd = Rsqrt(variance + eps);
  Value y = (x - mean) * rstd * BroadcastableParameter(weight, shape, x, 1) +
            BroadcastableParameter(bias, shape, x, 0);
  DType statistics = ParameterDType(self, {weight, bias});
  return {Reshape(Convert(y, self.dtype()), self.shape()),
          Reshape(Convert(mean, statistics), {batch, groups}),
          Reshape(Convert(rstd, statistics), {batch, groups})};
}

Values GroupNormBackward(const Value& grad, const Value& self, const Value& mean, const Value& rstd,
                         const Optional& weight, int64_t batch, int64_t channels, int64_t area,
                         int64_t groups, const Dims& wanted) {
  Dims shape = {groups, channels / groups, 1};
  Value x = Reshape(Widen(self), {batch, groups, channels / groups, area});
  Dims per_group = {batch, groups, 1, 1};
  Backward backward{Reshape(Widen(grad), x.shape()),
                    x,
                    BroadcastableParameter(mean, per_group, x, 0),
                    BroadcastableParameter(rstd, per_group, x, 1),
                    BroadcastableParameter(weight, shape, x, 1),
                    shape};
  return backward.All(backward.OfInput({2, 3}), self.type, {{channels}, mean.dtype()}, wanted);
}

Values WeightNormBackward(const Value& grad, const Value& direction, const Value& length,
                          const Value& norm) {
  Value unit = Widen(direction) / Widen(norm);
  Value along = SumTo(Widen(grad) * unit, length.shape());
  return {Convert((Widen(grad) - along * unit) * (Widen(length) / Widen(norm)), direction.dtype()),
          Convert(along, length.dtype())};
}

const Table kOps = {
    {"native_layer_norm", kFloats, LayerNorm},
    {"native_layer_norm_backward", kFloats, LayerNormBackward},
    {"native_batch_norm",
     kFloats,
     BatchNorm,
     {.strides = Strides::kMemoryFormat, .hidden_writes = {3, 4}}},
    {"_native_batch_norm_legit", kFloats, BatchNorm, {.strides = Strides::kMemoryFormat}},
    {"_native_batch_norm_legit.no_stats",
     kFloats,
     BatchNormWithoutState,
     {.strides = Strides::kMemoryFormat}},
    {"_batch_norm_with_update", kFloats, BatchNormWithUpdate, {.strides = Strides::kMemoryFormat}},
    {"native_batch_norm_backward batch_norm_backward",
     kFloats,
     BatchNormBackward,
     {.strides = Strides::kMemoryFormat}},
    {"native_group_norm", kFloats, GroupNorm, {.strides = Strides::kMemoryFormat}},
    {"native_group_norm_backward", kFloats, GroupNormBackward, {.strides = Strides::kMemoryFormat}},
    {"_weight_norm_interface_backward", kFloats, WeightNormBackward},
};

}  // namespace
}  // namespace torch_tpu::lower
