#pragma once

#include "base/type.h"
#include "pjrt/event.h"

namespace torch_tpu::pjrt {

// An array in a device's memory.
class Buffer {
 public:
  Buffer(Plugin plugin, PJRT_Buffer* buffer) : buffer_(plugin, buffer) {}

  // Waits for the array, and copies it to `host` in row-major order.
  void Download(const Type& type, void* host) const;
  // `host` has to stay valid until the event is ready.
  [[nodiscard]] Event StartDownload(const Type& type, void* host) const;
  Buffer CopyTo(PJRT_Device* device) const;

  // Whether an execution has consumed the buffer.
  bool IsDonated() const;
  // Returns the error of the work that was to fill the buffer, if that work is known to have
  // failed.
  std::exception_ptr Failure() const;

  PJRT_Buffer* get() const { return buffer_.get(); }

 private:
  Event Ready() const;

  Owned<PJRT_Buffer> buffer_;
};

}  // namespace torch_tpu::pjrt
