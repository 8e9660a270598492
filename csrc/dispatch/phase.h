#pragma once

#include <c10/core/Device.h>

#include "tape/recording.h"

namespace torch_tpu::dispatch {

// Call it for every op. Returns the part of a training step that this thread is in. In a backward
// pass, it arranges for the tape to be cut when the pass ends.
//
// It also keeps this thread's backward passes on this thread. Autograd's own thread would have
// another tape and hear no Ctrl-C, and it does not exist if a backward pass ran before our import.
tape::Phase EnterPhase(c10::DeviceIndex device);

// Whether this thread is within an optimizer's step. The optimizers' hooks set it.
bool& IsInOptimizerStep();

}  // namespace torch_tpu::dispatch
