#pragma once

#include "lower/attention.h"

// The attention of `scaled_dot_product_attention`, where all sequences of a batch are equally long.
namespace torch_tpu::lower {

// With more scores than this in each head, attention runs in tiles, so that its memory grows only
// linearly with the length.
constexpr int64_t kMostScoresAtOnce = int64_t{1024} * 1024;

struct DenseMasking {
  Optional bias;
  bool is_causal;
  // Only attention in tiles has dropout.
  double dropout;
  Value seed;
};

Attended AttendDense(Attention whole, const DenseMasking& masking);
// Returns the gradients of the query, key and value, and if `of_bias`, that of the bias.
Values DenseGradients(Attention whole, const DenseMasking& masking, const Upstream& upstream,
                      bool of_bias);

}  // namespace torch_tpu::lower
