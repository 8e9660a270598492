#pragma once

#include "lower/common.h"

// Scaled dot-product attention on [batch, head, position, width], with grouped heads.
namespace torch_tpu::lower {

// A problem, or one tile of it: some of the queries against some of the keys.
struct Attention {
  Value query, key, value;
  Optional bias;
  double scale;
  // These two broadcast to the scores: false where a query must not see a key, and what dropout
  // multiplies each weight by.
  Optional visible, dropout;

  Value Scores() const;
  // The weighted sums of the values, in float32 or wider.
  Value Mix(const Value& weights) const;
  // Of the query, key, value and bias, as wide. `agreement` is the sum of `grad` times the result.
  Values Gradients(const Value& grad, const Value& logsumexp, const Value& agreement) const;
};

// With more queries and keys than this it works in tiles, so that its memory grows only linearly.
constexpr int64_t kLongestWholeAttention = 1024;

// What whole attention keeps in `visible` and `dropout`, for making those tile by tile.
struct Masking {
  bool is_causal;
  double dropout;
  Value seed;
};

// Both paths treat a row that is masked out entirely as weights of zero, not NaN.
Value Finite(const Value& peak);

// Returns the unnormalized result, and each row's greatest score and sum of exponentials.
Values AttendInTiles(const Attention& whole, const Masking& masking);
Values GradientsInTiles(const Attention& whole, const Masking& masking, const Value& grad,
                        const Value& logsumexp, const Value& agreement, bool of_bias);

}  // namespace torch_tpu::lower
