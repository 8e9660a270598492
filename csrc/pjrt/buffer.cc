#include "pjrt/buffer.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/metrics.h"

namespace torch_tpu::pjrt {

bool Event::IsReady() const {
  return PJRT_CALL(event_.plugin(), Event_IsReady, .event = event_.get()).is_ready;
}

void Event::Await() const {
  // Falling asleep and waking take longer than a small program or transfer does.
  constexpr std::chrono::microseconds kPolling(50);
  auto deadline = std::chrono::steady_clock::now() + kPolling;
  while (!IsReady() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  PJRT_CALL(event_.plugin(), Event_Await, .event = event_.get());
}

bool Event::IsReadyBy(std::chrono::steady_clock::time_point deadline) const {
  auto start = std::chrono::steady_clock::now();
  for (auto now = start; !IsReady(); now = std::chrono::steady_clock::now()) {
    if (now > deadline) return false;
    // PJRT has no wait with a timeout. This oversleeps by a few percent at most.
    std::this_thread::sleep_for(
        std::min<std::chrono::nanoseconds>((now - start) / 32, std::chrono::milliseconds(10)));
  }
  return true;
}

Event Buffer::Download(const Type& type, void* host) const {
  // Without a layout a TPU would hand over its own, which is often not row-major.
  Dims minor_to_major = Range(0, std::ssize(type.shape));
  std::ranges::reverse(minor_to_major);
  PJRT_Buffer_MemoryLayout row_major{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  const Plugin& plugin = buffer_.plugin();
  auto copy = PJRT_CALL(plugin, Buffer_ToHostBuffer, .src = get(), .host_layout = &row_major,
                        .dst = host, .dst_size = static_cast<size_t>(type.bytes()));
  metrics().bytes_to_host += type.bytes();
  return {plugin, copy.event};
}

Buffer Buffer::CopyTo(PJRT_Device* device) const {
  const Plugin& plugin = buffer_.plugin();
  auto copy = PJRT_CALL(plugin, Buffer_CopyToDevice, .buffer = get(), .dst_device = device);
  return {plugin, copy.dst_buffer};
}

bool Buffer::IsDonated() const {
  return PJRT_CALL(buffer_.plugin(), Buffer_IsDeleted, .buffer = get()).is_deleted;
}

}  // namespace torch_tpu::pjrt
