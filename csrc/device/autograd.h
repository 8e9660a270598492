#pragma once

#include <c10/core/Device.h>

// What recording needs from the autograd engine, whose header is too heavy to spread.
namespace torch_tpu::device {

// The engine starts its device threads at the process's first backward pass, and has none for a
// device that is imported later. Backward then has to run on the thread that calls it.
void PrepareBackwardOnThisThread();

// Inside a backward pass, arranges for a cut when it ends. Returns whether this is inside one.
bool CutWhenBackwardEnds(c10::DeviceIndex device);

}  // namespace torch_tpu::device
