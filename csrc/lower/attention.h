#pragma once

#include "lower/common.h"

// Scaled dot-product attention on [batch, head, position, width], with grouped heads.
namespace torch_tpu::lower {

// The inputs of attention, or of one tile of it: some of the queries against some of the keys.
struct Attention {
  Value query, key, value;
  Optional bias;
  double scale;
  // Both broadcast to the scores. `visible` is false where a query must not see a key, and
  // `dropout` is the factor by which dropout multiplies each weight.
  Optional visible, dropout;

  Value Scores() const;
  // Applies dropout to `weights`, and returns the weighted sums of `value`, in float32 or wider.
  Value Mix(const Value& weights) const;
  // Returns the gradients of the query, key, value and bias, in float32 or wider. `agreement` is
  // the sum of `grad * output` along the last dimension.
  Values Gradients(const Value& grad, const Value& logsumexp, const Value& agreement) const;
};

// With more queries and keys than this, attention runs in tiles, so that its memory grows only
// linearly with the length.
constexpr int64_t kLongestWholeAttention = 1024;

// What is needed to make each tile's `visible` and `dropout`, which are too large to make whole.
struct Masking {
  bool is_causal;
  double dropout;
  Value seed;
};

// Replaces a row maximum of -inf by 0, so that a fully masked row gets weights of zero, not NaN.
Value Finite(const Value& peak);

// Returns the unnormalized output, each row's greatest score, and each row's sum of exponentials.
Values AttendInTiles(const Attention& whole, const Masking& masking);
Values GradientsInTiles(const Attention& whole, const Masking& masking, const Value& grad,
                        const Value& logsumexp, const Value& agreement, bool of_bias);

}  // namespace torch_tpu::lower
