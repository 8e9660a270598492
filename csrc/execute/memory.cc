#include "execute/memory.h"

#include <c10/core/Allocator.h>

#include <array>

#include "base/settings.h"
#include "pjrt/client.h"

namespace torch_tpu::graph {
namespace {

// Smaller requests are not worth a look at the system's memory.
constexpr int64_t kCheckedBytes = int64_t{64} << 20;

std::optional<pjrt::MemoryStats> PluginStats(int device) {
  return pjrt::client().Memory(pjrt::client().devices().at(device));
}

}  // namespace

Gauge& BufferBytes(int device) {
  static std::array<Gauge, kMaxDevices> gauges;
  return gauges.at(device);
}

MemoryInfo DeviceMemory(int device) {
  if (auto stats = PluginStats(device)) return {stats->limit - stats->in_use, stats->limit};
  MemoryInfo host = HostMemory();
  // The system does not count a buffer until a program has written to it.
  host.free = std::min(host.free, host.total - BufferBytes(device).current());
  return host;
}

void RequireMemory(int device, int64_t bytes) {
  if (bytes < kCheckedBytes || PluginStats(device)) return;
  if (bytes > DeviceMemory(device).free / 10 * 9) ThrowOutOfMemory(device, bytes);
}

void ThrowOutOfMemory(int device, int64_t bytes, const std::string& plugins_words) {
  using c10::CachingAllocator::format_size;
  MemoryInfo info = DeviceMemory(device);
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("TPU out of memory. Tried to allocate ", format_size(bytes), ". tpu:", device,
               " has ", format_size(info.total), ", of which ", format_size(info.free), " is free.",
               plugins_words.empty() ? "" : " The plugin says: ", plugins_words));
}

}  // namespace torch_tpu::graph
