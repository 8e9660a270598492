#pragma once

#include "trace/overload.h"

// The sizes, strides and dtypes that the CPU would give an op's results.
namespace torch_tpu::device {

// The results as meta tensors, or none if the op has no C++ meta function.
std::vector<at::Tensor> RunMeta(const Implementation& implementation, const Stack& inputs);

// For the other ops, by the rule that their table names.
Dims ResultStrides(lower::Strides rule, const Dims& shape, const Stack& inputs);

}  // namespace torch_tpu::device
