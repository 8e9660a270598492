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
  std::string tpu_kind;  // For example, "v6e".
};
Installation& installation();

enum class Mode : uint8_t { kFused, kPerOp, kBlocking };
enum class Fallback : uint8_t { kWarn, kError, kAllow };
// Whether to pad dynamic dimensions. kPoisoned is for tests: it pads nearly everything, and fills
// the padding with NaN and extreme integers.
enum class Buckets : uint8_t { kOn, kOff, kPoisoned };

enum class TransportChoice : uint8_t { kAuto, kXla, kGloo };

// The settings that come from the TORCH_TPU_* environment variables.
struct Settings {
  std::string plugin_path;
  std::optional<int> device_count;  // Unknown for a plugin given by path, until it starts.
  int cpu_devices = 1;
  // How many processes torchrun has started on this host, or 1.
  int local_ranks = 1;
  // True if every device index refers to this process's single chip, so that "tpu:<local rank>"
  // works under torchrun.
  bool indices_alias_one_chip = false;
  Mode mode = Mode::kFused;
  Fallback fallback = Fallback::kWarn;
  Buckets buckets = Buckets::kOn;
  TransportChoice transport = TransportChoice::kAuto;
  std::optional<std::filesystem::path> cache_directory;
  // Whether to use a cache that other users can write to.
  bool trusts_cache = false;
  // Whether the disk cache also keeps which dimensions are dynamic.
  bool caches_shapes = true;
  std::optional<std::filesystem::path> dump_directory;

  // These two have no variables. `torch.tpu` sets them.
  bool allows_compilation = true;
  // Within `torch.tpu.warm_up`, any shape that changes is known to go on changing.
  bool is_warming_up = false;
};

// Returns an environment variable without surrounding whitespace, or "" if it is not set.
std::string Variable(const char* name);
// Returns an environment variable as an integer, or null if it is not set. Raises unless it is
// within [least, greatest].
std::optional<int> ReadNumber(const char* name, int least, int greatest);

// Reads the settings from the environment, without caching. A bad value raises an error that names
// its variable.
Settings ReadSettings();

// The settings in force. They are read once, when the device is first used.
Settings& settings();

}  // namespace torch_tpu
