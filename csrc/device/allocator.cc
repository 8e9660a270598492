#include "device/allocator.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <array>

#include "base/settings.h"
#include "device/runtime.h"
#include "graph/memory.h"
#include "graph/tape.h"
#include "lower/context.h"
#include "pjrt/client.h"

namespace torch_tpu::device {
namespace {

// The bytes of a device's live storages, whether or not they have been computed yet.
Gauge& StorageBytes(c10::DeviceIndex device) {
  static std::array<Gauge, kMaxDevices> gauges;
  return gauges.at(device);
}

struct Allocation {
  graph::Storage state;
  c10::DeviceIndex device;
  int64_t counted_bytes;
  void* address;
};

// To pickle a storage, PyTorch wraps its address in a second one.
class AddressBook {
 public:
  void Add(Allocation* allocation) {
    std::scoped_lock lock(mutex_);
    if (allocation->address) allocations_[allocation->address] = allocation;
  }
  void Remove(const Allocation& allocation) {
    std::scoped_lock lock(mutex_);
    allocations_.erase(allocation.address);
  }
  Allocation* Find(const void* address) {
    std::scoped_lock lock(mutex_);
    auto found = allocations_.find(address);
    return found == allocations_.end() ? nullptr : found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, Allocation*> allocations_;
};

AddressBook& address_book() {
  static auto& instance = *new AddressBook;
  return instance;
}

void Free(void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  address_book().Remove(*allocation);
  StorageBytes(allocation->device).Subtract(allocation->counted_bytes);
}

// Libraries compare and subtract data pointers, so each storage gets a range of its own, far from
// any real memory. As on CUDA, an empty one gets null.
void* NewAddress(size_t bytes) {
  constexpr uintptr_t kAlignment = 512;
  constexpr uintptr_t kFirst = uintptr_t{1} << 61;
  static std::atomic<uintptr_t> used = 0;
  if (bytes == 0) return nullptr;
  uintptr_t start = used.fetch_add((bytes / kAlignment + 1) * kAlignment) % kFirst;
  return reinterpret_cast<void*>(kFirst + start);  // NOLINT(performance-no-int-to-ptr)
}

c10::DataPtr Allocate(c10::DeviceIndex device, size_t bytes) {
  RequireDevice(device);
  // The placeholders of a lowering stand for memory that is counted elsewhere.
  int64_t counted = lower::Context::Current() ? 0 : static_cast<int64_t>(bytes);
  static const int64_t capacity = graph::DeviceMemory(device).total;
  if (counted < 0 || counted > capacity) graph::ThrowOutOfMemory(device, counted);
  StorageBytes(device).Add(counted);
  auto* allocation = new Allocation{{}, device, counted, NewAddress(bytes)};
  address_book().Add(allocation);
  return {allocation->address, allocation, Free, {kTpu, device}};
}

void Report(const Gauge& gauge, c10::CachingAllocator::StatArray& stats) {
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

  // Nothing is cached, but the tape may be holding on to tensors that have been deleted.
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    if (!pjrt::HasClient()) return;
    for (int device = 0; device < DeviceCount(); ++device) graph::Tape::Lock(device)->Cut();
  }

  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    RequireDevice(device);
    c10::CachingDeviceAllocator::DeviceStats stats;
    Report(StorageBytes(device), stats.allocated_bytes);
    Report(graph::BufferBytes(device), stats.reserved_bytes);
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {}

  void resetPeakStats(c10::DeviceIndex device) override {
    RequireDevice(device);
    StorageBytes(device).ResetPeak();
    graph::BufferBytes(device).ResetPeak();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    RequireDevice(device);
    graph::MemoryInfo info = graph::DeviceMemory(device);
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
  auto tape = graph::Tape::Lock(storage.device().index());
  if (bytes > 0)
    static_cast<Allocation*>(resized.get_context())->state = std::move(StateOf(storage));
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

graph::Storage& StateOf(const c10::Storage& storage) {
  auto* allocation = storage.data_ptr().cast_context<Allocation>(Free);
  if (allocation) return allocation->state;
  allocation = address_book().Find(storage.data());
  TORCH_CHECK(allocation && std::cmp_equal(allocation->counted_bytes, storage.nbytes()),
              "a tpu storage cannot be made from a foreign address, or from part of another");
  return allocation->state;
}

}  // namespace torch_tpu::device
