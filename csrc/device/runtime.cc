#include "device/runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>

#include "base/settings.h"
#include "device/allocator.h"
#include "device/capture.h"
#include "device/event.h"
#include "device/generator.h"
#include "device/pinned.h"
#include "hlo/syntax.h"
#include "pjrt/client.h"

namespace torch_tpu::device {
namespace {

thread_local c10::DeviceIndex current_device = 0;
// Streams are only labels: a device has one queue, which keeps any order that they could ask for.
thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};

// The index of the process's one chip, or -1 if it has several or has made no tensor yet.
std::atomic<c10::DeviceIndex> claimed_index = -1;

c10::DeviceIndex IndexOf(c10::Device device) {
  return Canonical(device.has_index() ? device.index() : current_device);
}

c10::Stream StreamOn(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kTpu, IndexOf(device)}, id);
}

void SetDevice(c10::DeviceIndex device) {
  if (device == current_device) return;
  TORCH_CHECK(device >= 0 && device < DeviceCount(), "there is no device tpu:", +device, "; found ",
              +DeviceCount());
  current_device = device;
}

// A thread may record an event anew while another thread waits for its earlier recording.
using EventHandle = std::shared_ptr<const Event>;

EventHandle EventOf(void* handle) { return std::atomic_load(static_cast<EventHandle*>(handle)); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kTpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return DeviceCount(); }
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (int dtype = 0; dtype < c10::NumScalarTypes; ++dtype) {
      uint64_t supported = hlo::syntax::IsSupported(static_cast<DType>(dtype));
      capability.capability_data.capability_bits |= supported << dtype;
    }
    return capability;
  }

  c10::Device getDevice() const override { return {kTpu, CurrentDevice()}; }
  void setDevice(c10::Device device) const override { SetDevice(IndexOf(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = IndexOf(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    Span span("tpu::synchronize", [] { return Note{"the host waits for the device"}; });
    before_synchronize.load()();
    DeviceState::Lock(IndexOf({kTpu, device}))->Synchronize(tape::CutReason::kSynchronize);
  }

  c10::Stream getStream(c10::Device device) const override {
    return StreamOn(device, current_streams.at(IndexOf(device)));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return StreamOn(device, 0); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return StreamOn(device, ++last_id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return StreamOn(stream.device(),
                    std::exchange(current_streams.at(IndexOf(stream.device())), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    DeviceState::Access state = DeviceState::Lock(IndexOf(stream.device()));
    state->recorder().Report(tape::CutReason::kQuery);
    return state->Query(tape::Work::All());
  }
  bool isStreamCapturing(const c10::Stream& /*stream*/) const override {
    return Capture::Current() != nullptr;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }

  void record(void** handle, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    auto event =
        std::make_shared<const Event>(IndexOf(stream.device()),
                                      /*is_timed=*/flag == c10::EventFlag::BACKEND_DEFAULT);
    if (!*handle) *handle = new EventHandle;
    std::atomic_store(static_cast<EventHandle*>(*handle), std::move(event));
  }
  void block(void* /*handle*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* handle) const override { return !handle || EventOf(handle)->Query(); }
  void synchronizeEvent(void* handle) const override {
    if (handle) EventOf(handle)->Synchronize();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return EventOf(start)->MillisecondsUntil(*EventOf(end));
  }
  void destroyEvent(void* handle, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<EventHandle*>(handle);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return DeviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return pjrt::HasClient(); }

  c10::DeviceIndex deviceCount() const override { return DeviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return CurrentDevice(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { SetDevice(device); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return Guard().exchangeDevice({kTpu, device}).index();
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return DefaultGenerator(IndexOf({kTpu, device}));
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return NewGenerator(IndexOf({kTpu, device}));
  }

  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return PinnedAllocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

}  // namespace

void RegisterRuntime() {
  c10::impl::registerDeviceGuard(kTpu, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  RegisterPinnedAllocator();
}

c10::DeviceIndex DeviceCount() noexcept {
  try {
    static std::atomic<size_t> running_count = 0;
    if (running_count == 0) {
      if (!pjrt::HasClient() && !RequestedMesh().empty()) return 1;
      std::optional<int> count = pjrt::HasClient() ? std::nullopt : ReadSettings().device_count;
      if (count) return static_cast<c10::DeviceIndex>(*count);
      running_count = pjrt::client().device_count();
    }
    return static_cast<c10::DeviceIndex>(running_count);
  } catch (const std::exception&) {
    // With no device, scripts would quietly choose the CPU. With one, its first use raises the
    // error.
    return 1;
  }
}

c10::DeviceIndex CurrentDevice() { return Canonical(current_device); }

bool IsOneChip() {
  if (DeviceCount() == 1) return false;
  // A plugin that was given by path has been started, to count its devices.
  if (!pjrt::HasClient()) return ReadSettings().indices_alias_one_chip;
  const std::vector<PJRT_Device*>& chips = pjrt::client().devices();
  return chips.front() == chips.back();
}

c10::DeviceIndex Canonical(c10::DeviceIndex device) {
  c10::DeviceIndex claimed = claimed_index;
  return claimed >= 0 && device >= 0 && device < DeviceCount() ? claimed : device;
}

c10::DeviceIndex Claim(c10::DeviceIndex device) {
  static const bool is_one_chip = IsOneChip();
  if (!is_one_chip) return device;
  c10::DeviceIndex none = -1;
  return claimed_index.compare_exchange_strong(none, device) ? device : none;
}

bool IsPlanning() { return DeviceState::At(0).is_planning(); }

void RequireDevice(c10::DeviceIndex device) {
  int64_t count = pjrt::client().device_count();
  TORCH_CHECK(device >= 0 && device < count, "there is no device tpu:", +device, "; found ", count);
}

}  // namespace torch_tpu::device
