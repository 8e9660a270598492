#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace torch_tpu {

constexpr int kMaxDevices = 64;

// What the Python package finds on this machine when it is imported.
struct Installation {
  std::string cpu_plugin;
  std::string libtpu;  // Empty if it is not installed.
  int tpu_devices = 0;
  std::string tpu_kind;  // Such as "v6e".
};
Installation& installation();

enum class Mode : uint8_t { kFused, kPerOp, kBlocking };
enum class Fallback : uint8_t { kWarn, kError, kAllow };
// The last is for tests: it pads nearly everything, with NaN and extreme integers.
enum class Buckets : uint8_t { kOn, kOff, kPoisoned };

enum class TransportChoice : uint8_t { kAuto, kXla, kGloo };

// The TORCH_TPU_* variables.
struct Settings {
  std::string plugin_path;
  std::optional<int> device_count;  // Unknown for a plugin given by path, until it starts.
  int cpu_devices = 1;
  // How many processes torchrun has started on this host, or 1.
  int local_ranks = 1;
  // Whether all of `device_count` are names for one chip.
  bool names_one_chip = false;
  Mode mode = Mode::kFused;
  Fallback fallback = Fallback::kWarn;
  Buckets buckets = Buckets::kOn;
  TransportChoice transport = TransportChoice::kAuto;
  std::optional<std::filesystem::path> cache_directory;
  // Whether to use a cache that other users can write to.
  bool trusts_cache = false;
  std::optional<std::filesystem::path> dump_directory;
};

// Without the spaces around it, and empty if it is not set.
std::string Variable(const char* name);
// Null if it is not set.
std::optional<int> ReadNumber(const char* name, int least, int greatest);

// Reads the environment anew. A wrong value raises an error that names its variable.
Settings ReadSettings();

// The settings in force: those of the device's first use.
Settings& settings();

}  // namespace torch_tpu
