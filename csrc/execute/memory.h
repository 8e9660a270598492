#pragma once

#include "base/host_memory.h"
#include "pjrt/executable.h"
#include "tape/data.h"

namespace torch_tpu::execute {

// The memory of one device, which on a mesh is that of all chips together. Its methods need no
// lock.
class DeviceMemory {
 public:
  explicit DeviceMemory(int device) : device_(device) {}

  pjrt::Chips chips() const;
  // The ids by which programs are assigned to the chips.
  std::span<const int64_t> ids() const;
  MemoryInfo Info() const;
  // The total of `Info`, as it was at the first call.
  int64_t total_bytes() const;
  // The free bytes of `Info`. Where the plugin keeps no statistics, it is a quick estimate.
  int64_t RoughlyFreeBytes() const;
  // The bytes in the device's buffers. The peak includes the scratch memory of programs.
  Gauge& buffer_bytes() { return buffer_bytes_; }

  // Makes `data` resident in the buffer.
  void Attach(tape::Data& data, pjrt::Buffer buffer);

  // A plugin that keeps no statistics lives in host memory, where Linux grants too much and then
  // kills the process. So this throws if the bytes will not fit. Other plugins refuse by
  // themselves.
  void Require(int64_t bytes) const;
  [[noreturn]] void ThrowOutOfMemory(int64_t bytes, const std::string& plugins_words = "") const;

 private:
  // Null if the plugin keeps no statistics.
  std::optional<MemoryInfo> PluginInfo() const;

  int device_;
  mutable std::atomic<int64_t> total_bytes_ = 0;
  mutable std::atomic<bool> lacks_statistics_ = false;
  Gauge buffer_bytes_;
};

}  // namespace torch_tpu::execute
