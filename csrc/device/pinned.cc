#include "device/pinned.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

#include "base/settings.h"
#include "device/allocator.h"
#include "device/state.h"

namespace torch_tpu::device {
namespace {

struct Block {
  std::unique_ptr<char, decltype(&c10::free_cpu)> memory;
  size_t bytes;
  // A bit for each device that the block has been lent to.
  std::atomic<uint64_t> devices = 0;
};

class Pinned final : public at::HostAllocator {
 public:
  static Pinned& Instance() {
    static auto& instance = *new Pinned;
    return instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto* data = static_cast<char*>(c10::alloc_cpu(bytes));
    std::scoped_lock lock(mutex_);
    if (data) blocks_[data].reset(new Block{{data, c10::free_cpu}, bytes});
    return {data, data, Free, c10::kCPU};
  }

  std::shared_ptr<Block> Find(const void* address) {
    const auto* data = static_cast<const char*>(address);
    std::scoped_lock lock(mutex_);
    auto found = blocks_.lower_bound(data);
    bool is_within = found != blocks_.end() && data < found->first + found->second->bytes;
    return is_within ? found->second : nullptr;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  // A transfer shares the ownership of its block, so there is no event to track.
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
  }

  std::mutex mutex_;
  std::map<const char*, std::shared_ptr<Block>, std::greater<>> blocks_;
};

}  // namespace

void RegisterPinnedAllocator() { at::setHostAllocator(kTpu, &Pinned::Instance()); }

c10::Allocator* PinnedAllocator() { return &Pinned::Instance(); }

bool IsPinned(const void* data) { return Pinned::Instance().Find(data) != nullptr; }

std::shared_ptr<const void> LendPinned(const void* data, c10::DeviceIndex device) {
  std::shared_ptr<Block> block = Pinned::Instance().Find(data);
  if (block) block->devices |= uint64_t{1} << device;
  return block;
}

void AwaitTransfers(const at::TensorBase& tensor, bool writes) {
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  std::shared_ptr<Block> block = Pinned::Instance().Find(data);
  if (!block) return;
  size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  for (c10::DeviceIndex index = 0; index < kMaxDevices; ++index) {
    if ((block->devices >> index & 1) == 0) continue;
    DeviceState::Access state = DeviceState::Lock(index);
    state->executor().transfers().AwaitHostMemory({data, bytes}, writes);
    state->Raise(state->executor().faults().SpoilerOfCopy(tape::CurrentThread()));
  }
}

}  // namespace torch_tpu::device
