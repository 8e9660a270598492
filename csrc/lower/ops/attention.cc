// Scaled dot-product attention on [batch, head, position, width], with grouped heads.

#include <cmath>

#include "lower/common.h"

namespace torch_tpu::lower {
namespace {

const Dims kHeads = {0, 1};

// The query heads that share a key head become one longer run of positions.
Value Grouped(const Value& x, const Value& key) {
  return Reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1) * x.size(2), x.size(3)});
}

Value Ungrouped(const Value& x, const Value& query) {
  return Reshape(x, WithSize(query.shape(), 3, x.size(3)));
}

double ScaleOf(const Value& query, std::optional<double> scale) {
  return scale.value_or(1 / std::sqrt(query.size(3)));
}

// For each query head: x times the transpose of its key or value head.
Value AgainstRows(const Value& x, const Value& rows) {
  return Ungrouped(Contract(Grouped(x, rows), {kHeads, {3}}, rows, {kHeads, {3}}), x);
}

// For each query head: the weighted sum of the rows of its key or value head.
Value MixRows(const Value& weights, const Value& rows) {
  Value mixed = Matmul(Grouped(Convert(weights, rows.dtype()), rows), rows);
  return Convert(Ungrouped(mixed, weights), rows.dtype());
}

// For each key head: the transposed weights times x, summed over its query heads.
Value MixQueries(const Value& weights, const Value& x, const Value& key) {
  Value mixed = Contract(Grouped(Convert(weights, x.dtype()), key), {kHeads, {2}}, Grouped(x, key),
                         {kHeads, {2}});
  return Convert(mixed, x.dtype());
}

Value Scores(const Value& query, const Value& key, const Optional& bias, bool is_causal,
             std::optional<double> scale) {
  Value scores = AgainstRows(query, key) * ScaleOf(query, scale);
  if (bias) scores = scores + Convert(*bias, scores.dtype());
  if (!is_causal) return scores;
  Dims plane = Trailing(scores.shape(), 2);
  return Select(Iota(plane, 1) <= Iota(plane, 0), scores, -kInfinity);
}

Values Attention(const Value& query, const Value& key, const Value& value, const Optional& bias,
                 bool is_causal, std::optional<double> scale) {
  Value scores = Scores(query, key, bias, is_causal, scale);
  // A row that is masked out entirely gets weights of zero, not NaN.
  Value peak = Max(scores, {3}, kKeepDims);
  Value is_masked = Equal(peak, -kInfinity);
  peak = Select(is_masked, 0, peak);
  Value exps = Exp(scores - peak);
  Value total = Select(is_masked, 1, Sum(exps, {3}, kKeepDims));
  return {Transpose(MixRows(exps / total, value), {0, 2, 1, 3}), Squeeze(peak + Log(total), 3)};
}

Values AttentionBackward(const Value& grad, const Value& query, const Value& key,
                         const Value& value, const Optional& bias, const Value& out,
                         const Value& logsumexp, bool is_causal, std::optional<double> scale) {
  Value weights = Exp(Scores(query, key, bias, is_causal, scale) - Unsqueeze(logsumexp, 3));
  Value of_scores =
      weights * (AgainstRows(grad, value) - Sum(Widen(grad) * Widen(out), {3}, kKeepDims));
  Value of_products = of_scores * ScaleOf(query, scale);
  return {MixRows(of_products, key), MixQueries(of_products, query, key),
          MixQueries(weights, grad, key),
          bias ? Convert(SumTo(of_scores, bias->shape()), bias->dtype()) : Value{}};
}

// From [batch, position, 3 x head x width] to a scaled query, a key and a value.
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
    {"attention(Tensor query, Tensor key, Tensor value, Tensor? bias, bool is_causal, float? scale)"
     " -> (Tensor out, Tensor logsumexp)",
     kFloats, Attention},
    {"attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? bias, "
     "Tensor out, Tensor logsumexp, bool is_causal, float? scale) -> (Tensor, Tensor, Tensor, "
     "Tensor)",
     kFloats, AttentionBackward},
    {"_transform_bias_rescale_qkv", kFloats, SplitProjections},
};

}  // namespace
}  // namespace torch_tpu::lower
