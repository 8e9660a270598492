#pragma once

#include "lower/op.h"

namespace torch_tpu::lower {

// The indexing x[entries] by tensors, in the terms of Gather. An undefined entry is a `:`.
struct AdvancedIndex {
  AdvancedIndex(const Value& x, const Values& entries);

  // Returns the permutation from Gather's result to PyTorch's. Gather puts the dimensions of the
  // indices first, but PyTorch leaves them in place if the indexed dimensions are adjacent.
  Dims ResultOrder() const;

  Dims dims;
  Values positions;  // The indices: checked, non-negative, and broadcast together.
  Dims shape;        // The shape of Gather's result.
};

}  // namespace torch_tpu::lower
