#pragma once

#include "trace/overload.h"

// Ops that take more than one recorded call, or some work on the host, or return more than tensors.
namespace torch_tpu::device {

void RegisterComposites();

// Moves the indices of the call at the top of `stack` to the device, and turns masks into
// positions.
void PrepareIndices(const Overload& overload, Stack& stack);

}  // namespace torch_tpu::device
