#include "pjrt/buffer.h"

#include <algorithm>
#include <chrono>

#include "base/activity.h"
#include "base/metrics.h"

namespace torch_tpu::pjrt {

void Buffer::Download(const Type& type, void* host) const {
  Span span("tpu::download");
  // A transfer cannot be called off, so Ctrl-C must not end the wait for a transfer into `host`.
  constexpr int64_t kMostStagedBytes = int64_t{64} << 10;
  if (type.bytes() > kMostStagedBytes) {
    Ready().Await();
    return StartDownload(type, host).AwaitToTheEnd();
  }
  // To PJRT, a null destination asks for the size.
  if (type.bytes() == 0) return Ready().Await();
  // Queueing a small transfer behind its program saves a round trip to the device.
  auto staged = std::make_shared<std::vector<char>>(type.bytes());
  Event done = StartDownload(type, staged->data());
  try {
    done.Await();
  } catch (const Interruption&) {
    done.OnReady([staged] {});
    throw;
  }
  std::ranges::copy(*staged, static_cast<char*>(host));
}

Event Buffer::StartDownload(const Type& type, void* host) const {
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

std::exception_ptr Buffer::Failure() const {
  Event ready = Ready();
  return ready.IsReady() ? ready.AwaitOutcome() : nullptr;
}

Event Buffer::Ready() const {
  return {buffer_.plugin(), PJRT_CALL(buffer_.plugin(), Buffer_ReadyEvent, .buffer = get()).event};
}

bool Buffer::IsDonated() const {
  return PJRT_CALL(buffer_.plugin(), Buffer_IsDeleted, .buffer = get()).is_deleted;
}

}  // namespace torch_tpu::pjrt
