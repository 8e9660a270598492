#pragma once

#include "lower/common.h"

// The arithmetic of attention on [batch, head, position, width], with grouped heads.
namespace torch_tpu::lower {

// What is done to the scaled products of queries and keys, before the softmax. `extras` are arrays
// that the caller carries from tile to tile, such as the gradient of a bias.
struct Scoring {
  // Returns the scores, and takes their gradient back to the products. Absent if they are the same.
  std::function<Value(const Value& products, Values& extras)> modify;
  std::function<Value(const Value& products, const Value& grad, Values& extras)> differentiate;
  // Both broadcast to the scores. `visible` is false where a query must not see a key, and
  // `dropout` is the factor by which dropout multiplies each weight.
  Optional visible, dropout;
};

// What the backward pass needs to know of each query. `agreement` is the sum of `grad * output`
// along the last dimension, less the gradient of the log-sum-exp. Both keep that dimension.
struct Upstream {
  Value grad, logsumexp, agreement;

  static Upstream Of(const Value& grad, const Value& out, const Value& logsumexp);
};

// The inputs of attention, or of one tile of it: some of the queries against some of the keys.
struct Attention {
  Value query, key, value;
  double scale;
  Scoring scoring;

  Value Scores(Values& extras) const;
  // Applies dropout to `weights`, and returns the weighted sums of `value`, in float32 or wider.
  Value Mix(const Value& weights) const;
  // Returns the gradients of the query, key and value, in float32 or wider.
  Values Gradients(const Upstream& upstream, Values& extras) const;
};

// The results of attention. A query that sees no key gets zeros, and -inf in both statistics.
struct Attended {
  Value out;
  // These keep the last dimension, with size 1. `peak` is each query's greatest score.
  Value logsumexp, peak;
};

Attended AttendAtOnce(const Attention& whole, Values& extras);

// Returns the factors by which dropout multiplies the weights of one tile. They follow from `seed`
// and `counter`, so that the backward pass can draw the same factors again.
Value DropoutFactors(double probability, const Value& seed, const Value& counter, const Type& type);

// Replaces a row maximum of -inf by 0, so that a fully masked row gets weights of zero, not NaN.
Value Finite(const Value& peak);
// Replaces a row's total of 0 by 1, for the same purpose.
Value AsDivisor(const Value& total);
Value WideZeros(const Value& like);

}  // namespace torch_tpu::lower
