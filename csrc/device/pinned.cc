#include "device/pinned.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

#include "device/allocator.h"

namespace torch_tpu::device {
namespace {

class Pinned final : public at::HostAllocator {
 public:
  static Pinned& Instance() {
    static auto& instance = *new Pinned;
    return instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    std::scoped_lock lock(mutex_);
    if (data) blocks_[static_cast<const char*>(data)] = bytes;
    return {data, data, Free, c10::kCPU};
  }

  bool Owns(const char* data) {
    std::scoped_lock lock(mutex_);
    auto block = blocks_.lower_bound(data);
    return block != blocks_.end() && data < block->first + block->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  // Transfers are done with the host's memory when they return, so there is nothing to track.
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void Free(void* data) {
    std::scoped_lock lock(Instance().mutex_);
    Instance().blocks_.erase(static_cast<const char*>(data));
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<const char*, size_t, std::greater<>> blocks_;
};

}  // namespace

void RegisterPinnedAllocator() { at::setHostAllocator(kTpu, &Pinned::Instance()); }

c10::Allocator* PinnedAllocator() { return &Pinned::Instance(); }

bool IsPinned(const void* data) { return Pinned::Instance().Owns(static_cast<const char*>(data)); }

}  // namespace torch_tpu::device
