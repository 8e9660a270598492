#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// A store through which the plugin's clients in several processes find each other.
struct KeyValueStore {
  std::function<void(const std::string& key, const std::string& value)> put;
  // Waits for a key, and returns null if it is still missing after the timeout.
  std::function<std::optional<std::string>(const std::string& key, std::chrono::milliseconds)> get;

  // Points the callbacks in `args` at this store, which must outlive the client created from them.
  void InstallCallbacks(PJRT_Client_Create_Args& args);
};

}  // namespace torch_tpu::pjrt
