#include "lower/attention.h"

#include <cmath>

#include "hlo/random_bits.h"

namespace torch_tpu::lower {
namespace {

const Dims kHeads = {0, 1};

// Folds the query heads that share a key head into one head with more positions.
Value Grouped(const Value& x, const Value& key) {
  return Reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1) * x.size(2), x.size(3)});
}

Value Ungrouped(const Value& x, const Value& query) {
  return Reshape(x, WithSize(query.shape(), 3, x.size(3)));
}

// For each query head, multiplies `x` by the transpose of the matching key or value head.
Value AgainstRows(const Value& x, const Value& rows) {
  return Ungrouped(Contract(Grouped(x, rows), {kHeads, {3}}, rows, {kHeads, {3}}), x);
}

// For each query head, multiplies `weights` by the matching key or value head.
Value MixRows(const Value& weights, const Value& rows) {
  return Ungrouped(Matmul(Grouped(Convert(weights, rows.dtype()), rows), rows), weights);
}

// For each key head, multiplies the transpose of `weights` by `x`, and sums over the query heads
// that share it.
Value MixQueries(const Value& weights, const Value& x, const Value& key) {
  return Contract(Grouped(Convert(weights, x.dtype()), key), {kHeads, {2}}, Grouped(x, key),
                  {kHeads, {2}});
}

Value Dropped(const Value& x, const Optional& dropout) { return dropout ? x * *dropout : x; }

Value ScoresFrom(const Value& products, const Scoring& scoring, Values& extras) {
  Value scores = scoring.modify ? scoring.modify(products, extras) : products;
  return scoring.visible ? Select(*scoring.visible, scores, -kInfinity) : scores;
}

}  // namespace

Upstream Upstream::Of(const Value& grad, const Value& out, const Value& logsumexp) {
  return {grad, Unsqueeze(logsumexp, -1),
          Sum(Widen(grad) * Widen(out), {out.rank() - 1}, kKeepDims)};
}

Value Attention::Scores(Values& extras) const {
  return ScoresFrom(AgainstRows(query, key) * scale, scoring, extras);
}

Value Attention::Mix(const Value& weights) const {
  return MixRows(Dropped(weights, scoring.dropout), value);
}

Values Attention::Gradients(const Upstream& upstream, Values& extras) const {
  const auto& [grad, logsumexp, agreement] = upstream;
  Value products = AgainstRows(query, key) * scale;
  Value weights = Exp(ScoresFrom(products, scoring, extras) - Finite(logsumexp));
  Value of_scores = weights * (Dropped(AgainstRows(grad, value), scoring.dropout) - agreement);
  if (scoring.differentiate) of_scores = scoring.differentiate(products, of_scores, extras);
  Value of_products = of_scores * scale;
  return {MixRows(of_products, key), MixQueries(of_products, query, key),
          MixQueries(Dropped(weights, scoring.dropout), grad, key)};
}

Attended AttendAtOnce(const Attention& whole, Values& extras) {
  Value scores = whole.Scores(extras);
  Value peak = Max(scores, {3}, kKeepDims);
  Value exps = Exp(scores - Finite(peak));
  Value total = AsDivisor(Sum(exps, {3}, kKeepDims));
  return {Convert(whole.Mix(exps / total), whole.query.dtype()), peak + Log(total), peak};
}

Value DropoutFactors(double probability, const Value& seed, const Value& counter,
                     const Type& type) {
  if (probability == 1) return Constant(0, type.dtype);
  Value bits = RandomBits(seed, counter, {type.shape, DType::UInt32});
  Value is_kept = bits >= static_cast<int64_t>(std::ldexp(probability, 32));
  return Convert(is_kept, type.dtype) / (1 - probability);
}

Value Finite(const Value& peak) { return Select(Equal(peak, -kInfinity), 0, peak); }

Value AsDivisor(const Value& total) { return Select(Equal(total, 0), 1, total); }

Value WideZeros(const Value& like) { return Constant(0, WideDType(like.dtype()), like.shape()); }

}  // namespace torch_tpu::lower
