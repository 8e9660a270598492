#pragma once

#include <cstdint>

#include "base/host_memory.h"
#include "base/metrics.h"

namespace torch_tpu::graph {

// The bytes in a device's buffers. The peak includes the scratch memory of programs.
Gauge& BufferBytes(int device);

MemoryInfo DeviceMemory(int device);

// A plugin that keeps no statistics lives in host memory, where Linux grants too much and then
// kills the process. This refuses beforehand; other plugins are left to refuse by themselves.
void RequireMemory(int device, int64_t bytes);

[[noreturn]] void ThrowOutOfMemory(int device, int64_t bytes,
                                   const std::string& plugins_words = "");

}  // namespace torch_tpu::graph
