#pragma once

#include <torch/library.h>

#include "trace/overload.h"

namespace torch_tpu::dispatch {

// Gives the named ops the kernels that they have for another key. Such a kernel gets our tensors,
// so it must only call other ops, and never touch their memory.
void BorrowKernels(torch::Library& library, const std::string& names, c10::DispatchKey owner);

// Makes the CPU the last resort for ops that the device has no kernel for. Call this after the
// kernels for sparse, quantized and nested tensors have been registered.
void RegisterFallback();

// Runs the call at the top of `stack` on CPU copies, and counts that. `also_written` are
// arguments that it mutates beyond those that its schema declares.
void RunOnCpu(const c10::OperatorHandle& op, trace::Stack& stack, const std::string& reason,
              const std::vector<size_t>& also_written = {});

}  // namespace torch_tpu::dispatch
