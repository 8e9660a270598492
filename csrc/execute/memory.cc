#include "execute/memory.h"

#include <c10/core/Allocator.h>

#include "pjrt/client.h"

namespace torch_tpu::execute {
namespace {

std::string MeshAdvice() {
  const pjrt::Client& client = pjrt::client();
  if (IsOnMesh()) return c10::str(" That is the sum over its ", mesh().size(), " chips.");
  if (client.ids().front() == client.ids().back() || settings().local_ranks > 1) return "";
  return c10::str(" This host has ", client.device_count(),
                  " chips, and TORCH_TPU_MESH=all makes them one device with all their memory.");
}

}  // namespace

pjrt::Chips DeviceMemory::chips() const { return pjrt::client().ChipsOf(device_); }

std::span<const int64_t> DeviceMemory::ids() const { return pjrt::client().IdsOf(device_); }

std::optional<MemoryInfo> DeviceMemory::PluginInfo() const {
  MemoryInfo sum{0, 0};
  for (PJRT_Device* chip : chips()) {
    std::optional<pjrt::MemoryStats> stats = pjrt::client().Memory(chip);
    if (!stats) return std::nullopt;
    sum.free += stats->limit - stats->in_use;
    sum.total += stats->limit;
  }
  return sum;
}

MemoryInfo DeviceMemory::Info() const {
  if (std::optional<MemoryInfo> info = PluginInfo()) return *info;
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
  std::optional<MemoryInfo> info = lacks_statistics_ ? std::nullopt : PluginInfo();
  lacks_statistics_ = !info;
  return info ? info->free : total_bytes() - buffer_bytes_.current();
}

void DeviceMemory::Attach(tape::Data& data, pjrt::Buffer buffer) {
  data.SetSharding(buffer.sharding());
  data.Become(tape::Data::Resident{
      std::make_shared<tape::CountedBuffer>(std::move(buffer), buffer_bytes_, data.held_bytes())});
}

void DeviceMemory::Require(int64_t bytes) const {
  // Smaller requests are not worth a look at the system's memory.
  constexpr int64_t kCheckedBytes = int64_t{64} << 20;
  if (bytes < kCheckedBytes || PluginInfo()) return;
  if (bytes > Info().free / 10 * 9) ThrowOutOfMemory(bytes);
}

void DeviceMemory::ThrowOutOfMemory(int64_t bytes, const std::string& plugins_words) const {
  using c10::CachingAllocator::format_size;
  MemoryInfo info = Info();
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("TPU out of memory. Tried to allocate ", format_size(bytes), ". tpu:", device_,
               " has ", format_size(info.total), ", of which ", format_size(info.free), " is free.",
               MeshAdvice(), plugins_words.empty() ? "" : " The plugin says: ", plugins_words));
}

}  // namespace torch_tpu::execute
