#pragma once

#include <optional>
#include <string>
#include <vector>

#include "pjrt/executable.h"

namespace torch_tpu::pjrt {

struct MemoryStats {
  int64_t in_use;
  int64_t limit;
};

// A running plugin and the devices that this process can address.
class Client {
 public:
  // `cpu_devices` matters only if the plugin turns out to be the CPU's.
  Client(const std::string& plugin_path, int cpu_devices);

  Executable Compile(const std::string& stablehlo) const;
  Executable Deserialize(const std::string& bytes) const;
  // `host` is row-major, and free to be reused on return.
  Buffer Upload(PJRT_Device* device, const Type& type, const void* host) const;

  std::string Kind(PJRT_Device* device) const;
  // Not every plugin keeps them.
  std::optional<MemoryStats> Memory(PJRT_Device* device) const;
  std::string Version() const;

  const std::vector<PJRT_Device*>& devices() const { return devices_; }
  const std::string& platform() const { return platform_; }
  const std::string& compile_options() const { return compile_options_; }

 private:
  void Start(const std::vector<PJRT_NamedValue>& options);

  Plugin plugin_;
  Owned<PJRT_Client> client_;
  std::string platform_;
  std::string compile_options_;
  std::vector<PJRT_Device*> devices_;
};

// The process's client, started on first use. Throws in the child of a fork.
const Client& client();
bool HasClient();

}  // namespace torch_tpu::pjrt
