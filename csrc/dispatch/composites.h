#pragma once

#include "trace/overload.h"

// Ops that take more than one recorded call, or some work on the host, or return more than tensors.
namespace torch_tpu::dispatch {

void RegisterComposites();

// Moves the indices of the call at the top of `stack` to the device, and turns masks into
// positions.
void PrepareIndices(const trace::Overload& overload, trace::Stack& stack);

}  // namespace torch_tpu::dispatch
