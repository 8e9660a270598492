#include "pjrt/buffer.h"

#include <algorithm>
#include <set>

#include "base/activity.h"
#include "base/metrics.h"
#include "pjrt/shards.h"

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
    done.OnReady([staged, done] {});
    throw;
  }
  std::ranges::copy(*staged, static_cast<char*>(host));
}

Event Buffer::StartDownload(const Type& type, void* host) const {
  if (sharding_.is_replicated()) return {plugin(), StartShardDownload(0, type, host)};

  // A shard that is not contiguous in the whole array arrives in memory of its own first.
  using Staged = std::vector<std::pair<ShardWindow, std::unique_ptr<char[]>>>;
  auto staged = std::make_shared<Staged>();
  auto* whole = static_cast<char*>(host);
  std::set<int64_t> started;
  Event done;
  try {
    for (int64_t chip = 0; chip < std::ssize(shards_); ++chip) {
      ShardWindow window(type, sharding_, chip);
      if (!started.insert(window.byte_offset()).second) continue;
      char* target = whole + window.byte_offset();
      if (!window.is_contiguous()) {
        target = staged->emplace_back(window, new char[window.type().bytes()]).second.get();
      }
      done.Add(plugin(), StartShardDownload(chip, window.type(), target));
    }
  } catch (const std::exception&) {
    done.AwaitToTheEnd();
    throw;
  }
  done.FinishWith([staged, whole] {
    for (const auto& [window, shard] : std::exchange(*staged, {})) window.Fill(whole, shard.get());
  });
  return done;
}

PJRT_Event* Buffer::StartShardDownload(size_t chip, const Type& type, void* host) const {
  // Without a layout a TPU would hand over its own, which is often not row-major.
  Dims minor_to_major = Range(0, std::ssize(type.shape));
  std::ranges::reverse(minor_to_major);
  PJRT_Buffer_MemoryLayout row_major{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  auto copy =
      PJRT_CALL(plugin(), Buffer_ToHostBuffer, .src = shard(chip), .host_layout = &row_major,
                .dst = host, .dst_size = static_cast<size_t>(type.bytes()));
  metrics().bytes_to_host += type.bytes();
  return copy.event;
}

Buffer Buffer::CopyTo(PJRT_Device* device) const {
  auto call = PJRT_CALL(plugin(), Buffer_CopyToDevice, .buffer = shard(0), .dst_device = device);
  Buffer copy;
  copy.AddShard(plugin(), call.dst_buffer);
  return copy;
}

std::exception_ptr Buffer::Failure() const {
  Event ready = Ready();
  return ready.IsReady() ? ready.AwaitOutcome() : nullptr;
}

Event Buffer::Ready() const {
  Event ready;
  for (const Owned<PJRT_Buffer>& one : shards_) {
    ready.Add(plugin(), PJRT_CALL(plugin(), Buffer_ReadyEvent, .buffer = one.get()).event);
  }
  return ready;
}

bool Buffer::IsDonated() const {
  return std::ranges::any_of(shards_, [&](const Owned<PJRT_Buffer>& one) {
    return PJRT_CALL(plugin(), Buffer_IsDeleted, .buffer = one.get()).is_deleted;
  });
}

}  // namespace torch_tpu::pjrt
