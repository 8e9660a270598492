#pragma once

#include <c10/core/Allocator.h>

// "Pinned" host memory. PJRT stages transfers itself, so this is ordinary memory that remembers
// having been asked for.
namespace torch_tpu::device {

void RegisterPinnedAllocator();
c10::Allocator* PinnedAllocator();
bool IsPinned(const void* data);

}  // namespace torch_tpu::device
