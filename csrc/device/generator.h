#pragma once

#include <ATen/core/Generator.h>

#include <optional>

// A generator is a seed and an offset into that seed's stream. Both stay on the host, so the
// numbers that an op draws are settled when it is called, wherever the tape is cut.
namespace torch_tpu::device {

const at::Generator& DefaultGenerator(c10::DeviceIndex device);
at::Generator NewGenerator(c10::DeviceIndex device);
// Seeds every possible device, because counting the real ones could start the plugin.
void SeedAllDevices(uint64_t seed);

struct StreamPosition {
  uint64_t seed;
  uint64_t offset;
};

// Takes the next `draws` positions from `generator`, or from the device's default one.
StreamPosition Reserve(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                       int64_t draws);

}  // namespace torch_tpu::device
