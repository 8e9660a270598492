#pragma once

#include <c10/core/Device.h>

#include "tape/recording.h"

namespace torch_tpu::device {

// Call it for every op. Returns the part of a training step that this thread is in. In a backward
// pass, it has the device's tape cut when that pass ends.
//
// It also keeps this thread's backward passes on this thread. Recording gains nothing from another,
// which would hear no Ctrl-C, and which does not exist if a backward pass ran before our import.
graph::Phase EnterPhase(c10::DeviceIndex device);

// For this thread. The optimizers' hooks set it.
bool& IsInOptimizerStep();

}  // namespace torch_tpu::device
