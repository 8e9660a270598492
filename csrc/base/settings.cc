#include "base/settings.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>
#include <c10/util/env.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <climits>
#include <vector>

namespace torch_tpu {
namespace {

namespace fs = std::filesystem;

std::string Lowercase(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// `choices` are in the order of the enum, whose first member is the default.
template <typename Enum>
Enum ReadChoice(const char* name, const std::vector<std::string>& choices) {
  std::string text = Variable(name);
  if (text.empty()) return Enum{};
  auto found = std::ranges::find(choices, Lowercase(text));
  TORCH_CHECK_VALUE(found != choices.end(), name, " must be one of ", c10::Join(", ", choices),
                    ", but is '", text, "'");
  return static_cast<Enum>(found - choices.begin());
}

bool ReadSwitch(const char* name, bool usual) {
  if (Variable(name).empty()) return usual;
  return ReadChoice<int>(name, {"on", "off", "1", "0", "true", "false", "yes", "no"}) % 2 == 0;
}

fs::path ExpandHome(const std::string& text) {
  return fs::absolute(text.starts_with("~/") ? Variable("HOME") + text.substr(1) : text);
}

std::optional<fs::path> ReadCacheDirectory() {
  std::string chosen = Variable("TORCH_TPU_CACHE_DIR");
  if (Lowercase(chosen) == "off") return std::nullopt;
  if (!chosen.empty()) return ExpandHome(chosen);
  fs::path xdg = Variable("XDG_CACHE_HOME");
  if (xdg.is_absolute()) return xdg / "torch_tpu";
  if (Variable("HOME").empty()) return std::nullopt;
  return ExpandHome("~/.cache/torch_tpu");
}

std::optional<fs::path> ReadDumpDirectory() {
  std::string chosen = Variable("TORCH_TPU_DUMP");
  if (chosen.empty() || Lowercase(chosen) == "off") return std::nullopt;
  std::error_code error;
  fs::create_directories(ExpandHome(chosen), error);
  TORCH_CHECK_VALUE(!error, "TORCH_TPU_DUMP must be a folder, but '", chosen,
                    "' cannot be made one: ", error.message());
  return ExpandHome(chosen);
}

// Counts the host's TPU devices that the user's list of chips leaves visible.
int VisibleDevices() {
  const Installation& found = installation();
  auto listed = [](const char* name) { return 1 + std::ranges::count(Variable(name), ','); };
  int64_t count = found.tpu_devices;
  if (!Variable("TPU_VISIBLE_DEVICES").empty()) {
    count = listed("TPU_VISIBLE_DEVICES");
  } else if (!Variable("TPU_VISIBLE_CHIPS").empty()) {
    bool has_two_cores = found.tpu_kind == "v3" || found.tpu_kind == "tpu7x";
    count = listed("TPU_VISIBLE_CHIPS") * (has_two_cores ? 2 : 1);
  }
  return static_cast<int>(std::min<int64_t>(count, found.tpu_devices));
}

void ChoosePlugin(Settings& settings) {
  const Installation& found = installation();
  std::string text = Variable("TORCH_TPU_PLUGIN");
  std::string name = Lowercase(text);
  if (name.empty()) name = found.tpu_devices > 0 ? "tpu" : "cpu";

  if (name == "cpu") {
    TORCH_CHECK(!found.cpu_plugin.empty(),
                "XLA's CPU plugin is not installed: pip install xla-cpu-pjrt");
    settings.plugin_path = found.cpu_plugin;
    settings.device_count = settings.cpu_devices > 1 ? settings.cpu_devices : settings.local_ranks;
    settings.indices_alias_one_chip = settings.cpu_devices == 1;
  } else if (name == "tpu") {
    TORCH_CHECK(!found.libtpu.empty(),
                "running on a TPU needs libtpu: install the extra torch-tpu-pjrt[tpu], or set "
                "TORCH_TPU_PLUGIN=cpu to run on XLA's CPU plugin");
    // Without chips, libtpu would look for them over the network.
    TORCH_CHECK(found.tpu_devices > 0,
                "TORCH_TPU_PLUGIN is 'tpu', but this machine has no TPU chip. Unset it to run on "
                "XLA's CPU plugin");
    settings.plugin_path = found.libtpu;
    settings.device_count = settings.local_ranks > 1 ? settings.local_ranks : VisibleDevices();
    settings.indices_alias_one_chip = settings.local_ranks > 1;
  } else {
    std::error_code ignored;
    settings.plugin_path = ExpandHome(text);
    TORCH_CHECK_VALUE(fs::is_regular_file(settings.plugin_path, ignored),
                      "TORCH_TPU_PLUGIN must be tpu, cpu or the path of a PJRT plugin, but '", text,
                      "' is not a file");
  }
}

}  // namespace

std::string Variable(const char* name) {
  std::string text = c10::utils::get_env(name).value_or("");
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t\r\n"));
}

std::optional<int> ReadNumber(const char* name, int least, int greatest) {
  std::string text = Variable(name);
  if (text.empty()) return std::nullopt;
  int number = least - 1;
  const char* end = text.data() + text.size();
  bool is_number = std::from_chars(text.data(), end, number).ptr == end;
  TORCH_CHECK_VALUE(is_number && number >= least && number <= greatest, name,
                    " must be a number from ", least, " to ", greatest, ", but is '", text, "'");
  return number;
}

Installation& installation() {
  static auto& instance = *new Installation;
  return instance;
}

Settings ReadSettings() {
  Settings settings{
      .cpu_devices = ReadNumber("TORCH_TPU_CPU_DEVICES", 1, kMaxDevices).value_or(1),
      .local_ranks = std::min(ReadNumber("LOCAL_WORLD_SIZE", 1, INT_MAX).value_or(1), kMaxDevices),
      .mode = ReadChoice<Mode>("TORCH_TPU_MODE", {"fused", "per_op", "blocking"}),
      .fallback = ReadChoice<Fallback>("TORCH_TPU_FALLBACK", {"warn", "error", "allow"}),
      .buckets = ReadSwitch("TORCH_TPU_BUCKETS", /*usual=*/true) ? Buckets::kOn : Buckets::kOff,
      .transport = ReadChoice<TransportChoice>("TORCH_TPU_TRANSPORT", {"auto", "xla", "gloo"}),
      .cache_directory = ReadCacheDirectory(),
      .trusts_cache = ReadSwitch("TORCH_TPU_TRUST_CACHE", /*usual=*/false),
      .caches_shapes = ReadSwitch("TORCH_TPU_CACHE_SHAPES", /*usual=*/true),
      .dump_directory = ReadDumpDirectory(),
  };
  ChoosePlugin(settings);
  return settings;
}

Settings& settings() {
  static auto& instance = *new Settings(ReadSettings());
  return instance;
}

}  // namespace torch_tpu
