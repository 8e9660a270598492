#pragma once

#include <ATen/core/TensorBase.h>

// Pinned memory is ordinary host memory that non-blocking copies may go on using after their calls.
namespace torch_tpu::device {

void RegisterPinnedAllocator();
c10::Allocator* PinnedAllocator();
bool IsPinned(const void* data);

// For a non-blocking copy to or from `device`. Returns an owner that keeps the memory valid even if
// its tensor is deleted, or null if the memory is not pinned.
std::shared_ptr<const void> LendPinned(const void* data, c10::DeviceIndex device);

// Waits for the non-blocking copies that write the CPU tensor and, if `writes`, for those that read
// it too. A CUDA stream keeps copies in the same order.
void AwaitTransfers(const at::TensorBase& tensor, bool writes);

}  // namespace torch_tpu::device
