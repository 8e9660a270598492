// Nested tensors in the strided layout. The jagged layout is made of dense tensors in Python.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_tpu::dispatch {

// Moves a nested tensor with its strides and gaps. PyTorch moves only a contiguous one.
at::Tensor MoveNested(const at::Tensor& nested, c10::Device device);

void RegisterNestedOps();

}  // namespace torch_tpu::dispatch
