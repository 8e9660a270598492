#pragma once

#include "device/overload.h"

namespace torch_tpu::device {

// The kernel of every lowered or decomposed op: puts the call on its device's tape, and replaces
// the arguments at the top of `stack` by the results.
void Record(const Overload& overload, Stack& stack);

// The same, for C++ callers. Returns the tensors among the results.
std::vector<at::Tensor> Record(const std::string& name, Stack arguments);

}  // namespace torch_tpu::device
