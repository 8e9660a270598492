#pragma once

#include "lower/op.h"

namespace torch_tpu::lower {

// The meaning of x[entries], where an undefined entry takes a whole dimension.
struct AdvancedIndex {
  AdvancedIndex(const Value& x, const Values& entries);

  // Turns the order of Gather's dimensions into PyTorch's, which keeps those of adjacent indices
  // in their place.
  Dims ResultOrder() const;

  Dims dims;
  Values positions;  // Checked, not negative, and broadcast together.
  Dims shape;        // Of Gather's result.
};

}  // namespace torch_tpu::lower
