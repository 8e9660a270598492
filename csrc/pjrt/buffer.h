#pragma once

#include "base/sharding.h"
#include "pjrt/event.h"

namespace torch_tpu::pjrt {

// An array in a device's memory. On a mesh, it has a shard on each chip.
class Buffer {
 public:
  // The shards are added afterwards, in the order of the chips.
  explicit Buffer(Sharding sharding = {}) : sharding_(sharding) {}
  void AddShard(Plugin plugin, PJRT_Buffer* shard) { shards_.emplace_back(plugin, shard); }

  // Waits for the array, and copies it to `host` in row-major order.
  void Download(const Type& type, void* host) const;
  // `host` has to stay valid, and is filled, when a wait for the event returns.
  [[nodiscard]] Event StartDownload(const Type& type, void* host) const;
  Buffer CopyTo(PJRT_Device* device) const;

  // Whether an execution has consumed the buffer.
  bool IsDonated() const;
  // Returns the error of the work that was to fill the buffer, if that work is known to have
  // failed.
  std::exception_ptr Failure() const;

  PJRT_Buffer* shard(size_t chip) const { return shards_[chip].get(); }
  const Sharding& sharding() const { return sharding_; }

 private:
  const Plugin& plugin() const { return shards_[0].plugin(); }
  Event Ready() const;
  PJRT_Event* StartShardDownload(size_t chip, const Type& type, void* host) const;

  c10::SmallVector<Owned<PJRT_Buffer>, 1> shards_;
  Sharding sharding_;
};

}  // namespace torch_tpu::pjrt
