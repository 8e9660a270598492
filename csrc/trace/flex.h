#pragma once

#include "trace/capture.h"

// `flex_attention` within a function that is being captured. The user's functions are traced once,
// on the placeholders of one tile.
namespace torch_tpu::trace {

struct FlexCall {
  // The query, the key and the value.
  TensorList operands;
  double scale;
  // The counts and the columns of the partial blocks, and then those of the full ones, if any.
  TensorList blocks;
  int64_t block_height, block_width;
  // Takes a tile's scores and its four vectors of positions. Returns its new scores and its mask.
  TensorFunction modify;
};

// Returns the output, the log-sum-exp and the greatest score of each query.
TensorList Flex(const FlexCall& call);

// `results` are the output and the log-sum-exp, and `grads` their gradients. `differentiate` takes
// the gradient of a tile's new scores, and then what `modify` takes. It returns the gradients of
// the scores and of each captured tensor. Returns the gradients of the operands and of those
// tensors.
TensorList FlexBackward(const FlexCall& call, const TensorList& results, const TensorList& grads,
                        const TensorList& captured, const TensorFunction& differentiate);

}  // namespace torch_tpu::trace
