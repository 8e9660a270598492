#pragma once

#include <deque>

#include "base/device_mutex.h"
#include "execute/transfers.h"

namespace torch_tpu::execute {

// Copies arrays from the host to one device, and keeps the bytes of the latest ones. A new batch
// whose shape turns out to be dynamic is then padded from those bytes.
class Uploads {
 public:
  Uploads(DeviceMutex& mutex, DeviceMemory& memory, Transfers& transfers)
      : mutex_(mutex), memory_(memory), transfers_(transfers) {}

  // For a tensor. It releases the device's lock while it copies.
  DataRef Upload(const Type& type, const Sharding& sharding, const HostArray& host);
  // For runtime scalars and padded copies. It keeps the lock, and keeps no bytes.
  DataRef UploadPadded(const Type& type, const void* host, const PaddingRef& padding);

 private:
  // Returns the event after which the plugin no longer reads `host`, if it goes on reading.
  std::optional<pjrt::Event> Fill(Data& data, const void* host, bool is_lasting);
  void Keep(Data& data, std::shared_ptr<const char[]> bytes);

  DeviceMutex& mutex_;
  DeviceMemory& memory_;
  Transfers& transfers_;
  // The host copies with what each counts towards the limit, oldest first.
  std::deque<std::pair<std::weak_ptr<HostCopy>, int64_t>> copies_;
  int64_t copied_bytes_ = 0;
};

}  // namespace torch_tpu::execute
