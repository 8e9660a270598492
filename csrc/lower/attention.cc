#include "lower/attention.h"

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

}  // namespace

Value Attention::Scores() const {
  Value scores = AgainstRows(query, key) * scale;
  if (bias) scores = scores + Convert(*bias, scores.dtype());
  return visible ? Select(*visible, scores, -kInfinity) : scores;
}

Value Attention::Mix(const Value& weights) const {
  return MixRows(Dropped(weights, dropout), value);
}

Values Attention::Gradients(const Value& grad, const Value& logsumexp,
                            const Value& agreement) const {
  Value weights = Exp(Scores() - logsumexp);
  Value of_scores = weights * (Dropped(AgainstRows(grad, value), dropout) - agreement);
  Value of_products = of_scores * scale;
  return {MixRows(of_products, key), MixQueries(of_products, query, key),
          MixQueries(Dropped(weights, dropout), grad, key),
          bias ? SumTo(of_scores, bias->shape()) : Value{}};
}

Value Finite(const Value& peak) { return Select(Equal(peak, -kInfinity), 0, peak); }

}  // namespace torch_tpu::lower
