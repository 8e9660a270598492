#include "execute/memory.h"

#include <c10/core/Allocator.h>

#include "pjrt/client.h"

namespace torch_tpu::execute {

PJRT_Device* DeviceMemory::handle() const { return pjrt::client().devices().at(device_); }

int64_t DeviceMemory::id() const { return pjrt::client().ids().at(device_); }

MemoryInfo DeviceMemory::Info() const {
  if (auto stats = pjrt::client().Memory(handle())) {
    return {stats->limit - stats->in_use, stats->limit};
  }
  MemoryInfo host = HostMemory();
  // The system does not count a buffer until a program has written to it.
  host.free = std::min(host.free, host.total - buffer_bytes_.current());
  return host;
}

int64_t DeviceMemory::total_bytes() const {
  if (total_bytes_ == 0) total_bytes_ = Info().total;
  return total_bytes_;
}

int64_t DeviceMemory::RoughlyFreeBytes() const {
  // Asking a plugin that has no statistics costs an exception.
  auto stats = lacks_statistics_ ? std::nullopt : pjrt::client().Memory(handle());
  lacks_statistics_ = !stats;
  return stats ? stats->limit - stats->in_use : total_bytes() - buffer_bytes_.current();
}

void DeviceMemory::Attach(tape::Data& data, pjrt::Buffer buffer) {
  data.Become(tape::Data::Resident{std::make_shared<tape::CountedBuffer>(
      std::move(buffer), buffer_bytes_, data.buffer_type().bytes())});
}

void DeviceMemory::Require(int64_t bytes) const {
  // Smaller requests are not worth a look at the system's memory.
  constexpr int64_t kCheckedBytes = int64_t{64} << 20;
  if (bytes < kCheckedBytes || pjrt::client().Memory(handle())) return;
  if (bytes > Info().free / 10 * 9) ThrowOutOfMemory(bytes);
}

void DeviceMemory::ThrowOutOfMemory(int64_t bytes, const std::string& plugins_words) const {
  using c10::CachingAllocator::format_size;
  MemoryInfo info = Info();
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("TPU out of memory. Tried to allocate ", format_size(bytes), ". tpu:", device_,
               " has ", format_size(info.total), ", of which ", format_size(info.free), " is free.",
               plugins_words.empty() ? "" : " The plugin says: ", plugins_words));
}

}  // namespace torch_tpu::execute
