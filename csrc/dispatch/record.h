#pragma once

#include "trace/overload.h"

namespace torch_tpu::device {

using Tensors = c10::SmallVector<at::Tensor, 3>;

// The kernel of every lowered or decomposed op: puts the call on its device's tape, and returns its
// new tensors.
Tensors RecordCall(const Overload& overload, c10::ArrayRef<c10::IValue> arguments);

// The same, where the results replace the arguments at the top of `stack`.
void Record(const Overload& overload, Stack& stack);

// The same, for C++ callers. Returns the tensors among the results.
std::vector<at::Tensor> Record(const std::string& name, Stack arguments);

}  // namespace torch_tpu::device
