#pragma once

#include <c10/core/Storage.h>

#include "device/storage.h"

// Storages on the device. Allocating one takes no device memory. Its first write does.
namespace torch_tpu::device {

constexpr c10::DeviceType kTpu = c10::DeviceType::PrivateUse1;

void RegisterAllocator();

c10::Storage NewStorage(c10::DeviceIndex device, size_t bytes);
// Keeps the contents that still fit.
void ResizeStorage(const c10::Storage& storage, size_t bytes);
// Slicing a storage, or DLPack, makes a second storage on some of the first one's addresses. This
// replaces such a part by a storage on all of them, and returns the byte at which the part starts.
int64_t WidenToWholeStorage(c10::Storage& storage);

Storage& StateOf(const c10::Storage& storage);

// The device must be locked.
void ForEachStorage(int device, c10::function_ref<void(Storage&)> visit);

}  // namespace torch_tpu::device
