#pragma once

#include <chrono>

#include "base/type.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// The completion of asynchronous work.
class Event {
 public:
  Event(Plugin plugin, PJRT_Event* event) : event_(plugin, event) {}

  bool IsReady() const;
  // Throws if the work failed.
  void Await() const;
  // Returns whether the work has ended, in success or failure, by then.
  bool IsReadyBy(std::chrono::steady_clock::time_point deadline) const;

 private:
  Owned<PJRT_Event> event_;
};

// An array in a device's memory.
class Buffer {
 public:
  Buffer(Plugin plugin, PJRT_Buffer* buffer) : buffer_(plugin, buffer) {}

  // Copies the array to `host` in row-major order, once it is ready.
  [[nodiscard]] Event Download(const Type& type, void* host) const;
  Buffer CopyTo(PJRT_Device* device) const;
  // Whether an execution has consumed it.
  bool IsDonated() const;

  PJRT_Buffer* get() const { return buffer_.get(); }

 private:
  Owned<PJRT_Buffer> buffer_;
};

}  // namespace torch_tpu::pjrt
