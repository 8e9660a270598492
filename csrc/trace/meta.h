#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

namespace torch_tpu::trace {

// Returns the C++ meta function of a structured op, or null. It is the CPU kernel's own code for
// shapes, strides and errors. The dispatcher cannot reach it, because Python's slower and slightly
// different meta functions are registered over it.
const c10::KernelFunction* FindMeta(const c10::OperatorName& name);

}  // namespace torch_tpu::trace
