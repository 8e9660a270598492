#pragma once

#include <c10/core/Device.h>

namespace torch_tpu::device {

// Call it for every op. Returns whether the op is part of a backward pass, and if so has the
// device's tape cut when that ends.
//
// It also keeps this thread's backward passes on this thread. Recording gains nothing from another,
// which would hear no Ctrl-C, and which does not exist if a backward pass ran before our import.
bool PrepareAutograd(c10::DeviceIndex device);

}  // namespace torch_tpu::device
