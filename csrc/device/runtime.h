#pragma once

#include <c10/core/Device.h>

#include <atomic>

// Devices, streams and events, as PyTorch's generic accelerator code sees them.
namespace torch_tpu::device {

void RegisterRuntime();

// Starts no client, unless the plugin was given by path and so has to be asked.
c10::DeviceIndex DeviceCount() noexcept;
c10::DeviceIndex CurrentDevice();

// Under torchrun a process has one chip, which scripts call tpu:0 or tpu:LOCAL_RANK. PyTorch takes
// different indices for different devices, so every index maps to that of the first tensor.
bool IsOneChip();
c10::DeviceIndex Canonical(c10::DeviceIndex device);
// Like `Canonical`, but for a new tensor. The first tensor settles the index.
c10::DeviceIndex Claim(c10::DeviceIndex device);

// `torch.tpu.synchronize` calls this first, for work that the hosts do on a device's behalf.
inline std::atomic<void (*)()> before_synchronize = +[] {};

// A plan covers all devices at once.
bool IsPlanning();

// Starts the client, and throws unless this device can be used.
void RequireDevice(c10::DeviceIndex device);

}  // namespace torch_tpu::device
