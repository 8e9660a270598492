#pragma once

#include "trace/overload.h"

namespace torch_tpu::dispatch {

using Tensors = c10::SmallVector<at::Tensor, 3>;

// Every lowered or decomposed op comes here. Puts the call on the thread's tape, and returns the
// call's new tensors.
Tensors RecordCall(const trace::Overload& overload, c10::ArrayRef<c10::IValue> arguments);

// Records a boxed call: the results replace the arguments at the top of `stack`.
void Record(const trace::Overload& overload, trace::Stack& stack);

// Records a call by the name of its overload. Returns the tensors among the results.
std::vector<at::Tensor> Record(const std::string& name, trace::Stack arguments);

}  // namespace torch_tpu::dispatch
