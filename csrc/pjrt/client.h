#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"
#include "pjrt/executable.h"
#include "pjrt/key_value.h"

namespace torch_tpu::pjrt {

struct MemoryStats {
  int64_t in_use;
  int64_t limit;
};

// A running plugin and the devices that this process can address.
class Client {
 public:
  // `store` may be null.
  Client(const Settings& settings, std::unique_ptr<KeyValueStore> store);

  // The executable has a replica on each of these devices.
  Executable Compile(const std::string& stablehlo, const Dims& device_ids) const;
  Executable Deserialize(const std::string& bytes) const;
  // `host` is row-major. If `is_lasting`, the plugin may go on reading it until the returned event
  // is ready. Otherwise it is free to be reused on return.
  std::pair<Buffer, Event> Upload(PJRT_Device* device, const Type& type, const void* host,
                                  bool is_lasting) const;

  std::string Kind(PJRT_Device* device) const;
  // Not every plugin keeps statistics.
  std::optional<MemoryStats> Memory(PJRT_Device* device) const;
  std::string Version() const;
  // Describes how the chips are connected. It is empty if the plugin does not say.
  std::string SerializedTopology() const;

  const std::vector<PJRT_Device*>& devices() const { return devices_; }
  // The ids of `devices`, and those of all processes' devices. Ids are unique within the slice.
  const Dims& ids() const { return ids_; }
  const Dims& slice_ids() const { return slice_ids_; }
  const std::string& platform() const { return platform_; }

 private:
  void Start(const std::vector<PJRT_NamedValue>& options);

  std::unique_ptr<KeyValueStore> store_;
  Plugin plugin_;
  Owned<PJRT_Client> client_;
  std::string platform_;

  std::vector<PJRT_Device*> devices_;
  Dims ids_;
  Dims slice_ids_;
};

// The process's client, started on first use. Throws in the child of a fork.
const Client& client();
bool HasClient();

// Runs just before the plugin is loaded, and may give the client a store.
std::function<std::unique_ptr<KeyValueStore>()>& BeforeStart();

}  // namespace torch_tpu::pjrt
