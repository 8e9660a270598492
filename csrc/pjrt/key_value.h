#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// Through which the plugin's clients in several processes find each other.
struct KeyValueStore {
  std::function<void(const std::string& key, const std::string& value)> put;
  // Null if the key is still missing after the timeout.
  std::function<std::optional<std::string>(const std::string& key, std::chrono::milliseconds)> get;

  // It must outlive the client that is created with `args`.
  void LendTo(PJRT_Client_Create_Args& args);
};

}  // namespace torch_tpu::pjrt
