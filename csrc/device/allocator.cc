#include "device/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <deque>

#include "base/settings.h"
#include "cache/executables.h"
#include "device/runtime.h"
#include "device/state.h"
#include "lower/context.h"
#include "pjrt/client.h"

namespace torch_tpu::device {
namespace {

struct Allocation {
  Storage state;
  c10::DeviceIndex device = 0;
  Gauge* gauge = nullptr;
  int64_t counted_bytes = 0;
  void* address = nullptr;
};

// Libraries compare and subtract data pointers, so each allocation has a range of addresses of its
// own, far from any real memory. To pickle a storage, PyTorch wraps its address in a second
// storage.
class Pool {
 public:
  Allocation* Take() {
    std::scoped_lock lock(mutex_);
    if (unused_.empty()) {
      TORCH_CHECK(all_.size() < kFirst / kRange, "there are too many tpu tensors at once");
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      auto* address = reinterpret_cast<void*>(kFirst + all_.size() * kRange);
      return &all_.emplace_back(Allocation{.address = address});
    }
    Allocation* allocation = unused_.back();
    unused_.pop_back();
    return allocation;
  }

  void GiveBack(Allocation* allocation) {
    // This is destroyed after the lock is released, because freeing a buffer calls the plugin.
    Storage dying;
    std::scoped_lock lock(mutex_);
    std::swap(dying, allocation->state);
    allocation->counted_bytes = 0;
    unused_.push_back(allocation);
  }

  void ForEach(int device, c10::function_ref<void(Storage&)> visit) {
    std::scoped_lock lock(mutex_);
    for (Allocation& allocation : all_) {
      if (allocation.device == device) visit(allocation.state);
    }
  }

  // Returns the allocation in whose range the address lies.
  Allocation* Find(const void* address) {
    std::scoped_lock lock(mutex_);
    size_t index = (reinterpret_cast<uintptr_t>(address) - kFirst) / kRange;
    return index < all_.size() ? &all_[index] : nullptr;
  }

 private:
  static constexpr uintptr_t kFirst = uintptr_t{1} << 62;
  static constexpr uintptr_t kRange = uintptr_t{1} << 37;

  std::mutex mutex_;
  std::deque<Allocation> all_;
  std::vector<Allocation*> unused_;
};

Pool& pool() {
  static auto& instance = *new Pool;
  return instance;
}

void Free(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  allocation->gauge->Subtract(allocation->counted_bytes);
  pool().GiveBack(allocation);
}

c10::DataPtr Allocate(c10::DeviceIndex device, size_t bytes) {
  RequireDevice(device);
  device = Claim(device);
  // The placeholders of a lowering stand for memory that is counted elsewhere.
  int64_t counted = lower::Context::Current() ? 0 : static_cast<int64_t>(bytes);
  DeviceState& state = DeviceState::At(device);
  if (counted < 0 || counted > state.LargestTensorBytes()) state.memory().ThrowOutOfMemory(counted);
  Allocation* allocation = pool().Take();
  allocation->device = device;
  allocation->counted_bytes = counted;
  allocation->gauge = &state.storage_bytes();
  allocation->gauge->Add(counted);
  // As on CUDA, an empty storage has no address.
  return {bytes > 0 ? allocation->address : nullptr, allocation, Free, {kTpu, device}};
}

void Fill(const Gauge& gauge, c10::CachingAllocator::StatArray& stats) {
  auto& all = stats[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
  all.current = gauge.current();
  all.peak = gauge.peak();
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return Allocate(CurrentDevice(), bytes); }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "tpu memory cannot be copied by address");
  }

  bool initialized() override { return pjrt::HasClient(); }

  // No buffers are cached, but the tape may be holding on to tensors that have been deleted.
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    if (!pjrt::HasClient()) return;
    for (c10::DeviceIndex device = 0; device < DeviceCount(); ++device) {
      DeviceState::Lock(device)->recorder().Report(tape::CutReason::kEmptyCache);
    }
    cache::ReleaseIdleExecutables();
  }

  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    RequireDevice(device);
    DeviceState& state = DeviceState::At(Canonical(device));
    c10::CachingDeviceAllocator::DeviceStats stats;
    Fill(state.storage_bytes(), stats.allocated_bytes);
    Fill(state.memory().buffer_bytes(), stats.reserved_bytes);
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}

  void resetPeakStats(c10::DeviceIndex device) override {
    RequireDevice(device);
    DeviceState& state = DeviceState::At(Canonical(device));
    state.storage_bytes().ResetPeak();
    state.memory().buffer_bytes().ResetPeak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    RequireDevice(device);
    DeviceState::Access state = DeviceState::Lock(Canonical(device));
    MemoryInfo info = state->runner().Memory(state->storage_bytes().current());
    return {info.free, info.total};
  }
};

Allocator* allocator() {
  static auto* instance = new Allocator;
  return instance;
}

}  // namespace

void RegisterAllocator() { c10::SetAllocator(kTpu, allocator()); }

c10::Storage NewStorage(c10::DeviceIndex device, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, Allocate(device, bytes), allocator(),
          /*resizable=*/true};
}

void ResizeStorage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr resized = Allocate(storage.device().index(), bytes);
  DeviceState::Access state = DeviceState::Lock(storage.device().index());
  if (bytes > 0)
    static_cast<Allocation*>(resized.get_context())->state = std::move(StateOf(storage));
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

void ForEachStorage(int device, c10::function_ref<void(Storage&)> visit) {
  pool().ForEach(device, visit);
}

int64_t WidenToWholeStorage(c10::Storage& storage) {
  if (storage.data_ptr().cast_context<Allocation>(Free)) return 0;
  const Allocation* whole = pool().Find(storage.data());
  if (!whole) return 0;
  int64_t start = static_cast<const char*>(storage.data()) - static_cast<char*>(whole->address);
  if (start == 0 && std::cmp_equal(storage.nbytes(), whole->counted_bytes)) return 0;
  // The part keeps the whole alive.
  auto release = [](void* part) { delete static_cast<c10::Storage*>(part); };
  c10::DataPtr data(whole->address, new c10::Storage(storage), release, storage.device());
  storage = c10::Storage(c10::Storage::use_byte_size_t(), whole->counted_bytes, std::move(data));
  return start;
}

Storage& StateOf(const c10::Storage& storage) {
  auto* allocation = storage.data_ptr().cast_context<Allocation>(Free);
  if (allocation) return allocation->state;
  allocation = pool().Find(storage.data());
  TORCH_CHECK(allocation && allocation->address == storage.data() &&
                  std::cmp_equal(allocation->counted_bytes, storage.nbytes()),
              "a tpu storage cannot be made from a foreign address, or from part of another");
  return allocation->state;
}

}  // namespace torch_tpu::device
