#pragma once

#include <c10/core/Device.h>

// Devices, streams and events, as PyTorch's generic accelerator code sees them.
namespace torch_tpu::device {

void RegisterRuntime();

// Starts no client, unless the plugin was given by path and so has to be asked.
c10::DeviceIndex DeviceCount() noexcept;
c10::DeviceIndex CurrentDevice();
// Starts the client, and throws unless this device can be used.
void RequireDevice(c10::DeviceIndex device);

}  // namespace torch_tpu::device
