// Scaled dot-product attention on [batch, head, position, width], with grouped heads.

#include "lower/attention.h"

#include <cmath>

namespace torch_tpu::lower {
namespace {

bool IsLong(const Value& query, const Value& key) {
  return std::min(query.size(2), key.size(2)) > kLongestWholeAttention;
}

Attention Describe(const Value& query, const Value& key, const Value& value, const Optional& bias,
                   bool is_causal, std::optional<double> scale) {
  Attention attention{query, key, value, bias, scale.value_or(1 / std::sqrt(query.size(3)))};
  Dims plane = {query.size(2), key.size(2)};
  if (is_causal) attention.visible = Iota(plane, 1) <= Iota(plane, 0);
  return attention;
}

Values Attend(const Value& query, const Value& key, const Value& value, const Optional& bias,
              double dropout, bool is_causal, std::optional<double> scale) {
  Attention attention = Describe(query, key, value, bias, is_causal, scale);
  Value seed = dropout > 0 ? DrawBits({}, DType::UInt64) : Constant(0, DType::UInt64);
  auto divisor = [](const Value& total) { return Select(Equal(total, 0), 1, total); };
  Value out, peak, total;
  if (IsLong(query, key)) {
    Values tiled = AttendInTiles(attention, {is_causal, dropout, seed});
    peak = Finite(tiled[1]);
    total = divisor(tiled[2]);
    out = tiled[0] / total;
  } else {
    TPU_REQUIRE(dropout == 0);
    Value scores = attention.Scores();
    peak = Finite(Max(scores, {3}, kKeepDims));
    Value exps = Exp(scores - peak);
    total = divisor(Sum(exps, {3}, kKeepDims));
    out = attention.Mix(exps / total);
  }
  return {Transpose(Convert(out, value.dtype()), {0, 2, 1, 3}), Squeeze(peak + Log(total), 3),
          Convert(seed, DType::Long)};
}

Values AttendBackward(const Value& grad, const Value& query, const Value& key, const Value& value,
                      const Optional& bias, const Value& out, const Value& logsumexp,
                      const Optional& seed, double dropout, bool is_causal,
                      std::optional<double> scale, bool of_bias) {
  Attention attention = Describe(query, key, value, bias, is_causal, scale);
  Masking masking{is_causal, dropout, seed ? Convert(*seed, DType::UInt64) : Value{}};
  Value rows = Unsqueeze(logsumexp, 3);
  Value agreement = Sum(Widen(grad) * Widen(out), {3}, kKeepDims);
  Values grads = IsLong(query, key)
                     ? GradientsInTiles(attention, masking, grad, rows, agreement, of_bias)
                     : attention.Gradients(grad, rows, agreement);
  Value bias_grad = of_bias && bias ? Convert(grads[3], bias->dtype()) : Value{};
  grads = Narrowed(grads, query.dtype());
  grads[3] = bias_grad;
  return grads;
}

// Splits packed projections of shape [batch, position, 3 x head x width] into a scaled query, a key
// and a value.
Values SplitProjections(const Value& projections, const Value& bias, int64_t heads) {
  TPU_REQUIRE(heads > 0);
  int64_t width = projections.size(2) / 3 / heads;
  Value all = Reshape(Widen(projections) + Widen(bias),
                      {projections.size(0), projections.size(1), 3, heads, width});
  auto part = [&](int64_t i, double scale) {
    return Convert(MoveDim(At(all, 2, i), 2, 1) * scale, projections.dtype());
  };
  return {part(0, 1 / std::sqrt(width)), part(1, 1), part(2, 1)};
}

const Table kOps = {
    {"attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float dropout, "
     "bool is_causal, float? scale) -> (Tensor out, Tensor logsumexp, Tensor seed)",
     kFloats, Attend},
    {"attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? bias, "
     "Tensor out, Tensor logsumexp, Tensor? seed, float dropout, bool is_causal, float? scale, "
     "bool of_bias) -> (Tensor, Tensor, Tensor, Tensor)",
     kFloats, AttendBackward},
    {"_transform_bias_rescale_qkv", kFloats, SplitProjections},
};

}  // namespace
}  // namespace torch_tpu::lower
