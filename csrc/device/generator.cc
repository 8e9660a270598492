#include "device/generator.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/TensorBase.h>

#include <cstring>

#include "base/settings.h"
#include "device/allocator.h"
#include "device/runtime.h"
#include "device/state.h"

namespace torch_tpu::device {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kTpu, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kTpu; }

  void set_current_seed(uint64_t seed) override { position_ = {seed, 0}; }
  uint64_t current_seed() const override { return position_.seed; }
  void set_offset(uint64_t offset) override { position_.offset = offset; }
  uint64_t get_offset() const override { return position_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return position_.seed;
  }

  // The state is the same 16 bytes as CUDA's, which DTensor takes apart.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({sizeof(position_)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &position_, sizeof(position_));
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(position_), "a tpu generator's state has ",
                sizeof(position_), " bytes, but this one has ", state.numel());
    std::memcpy(&position_, state.data(), sizeof(position_));
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->position_ = position_;
    return copy;
  }

  StreamPosition position_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator NewGenerator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device);
}

const at::Generator& DefaultGenerator(c10::DeviceIndex device) {
  return DeviceState::At(device > 0 && IsOneChip() ? 0 : device).default_generator();
}

void SeedAllDevices(uint64_t seed) {
  for (c10::DeviceIndex index = 0; index < kMaxDevices; ++index) {
    at::Generator generator = DeviceState::At(index).default_generator();
    std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

StreamPosition Reserve(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                       int64_t draws) {
  auto* source = at::get_generator_or_default<Generator>(generator, DefaultGenerator(device));
  std::scoped_lock lock(source->mutex_);
  StreamPosition position{source->current_seed(), source->get_offset()};
  source->set_offset(position.offset + draws);
  return position;
}

}  // namespace torch_tpu::device
