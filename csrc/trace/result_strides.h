#pragma once

#include "trace/overload.h"

// The sizes, strides and dtypes that the CPU would give an op's results.
namespace torch_tpu::trace {

// Returns the results as meta tensors, or none if the op has no C++ meta function.
std::vector<at::Tensor> RunMeta(const Implementation& implementation, const Stack& inputs);

// For an op without a meta function: returns the strides that the rule in the op's row gives.
Dims ResultStrides(lower::Strides rule, const Dims& shape, const Stack& inputs);

}  // namespace torch_tpu::trace
