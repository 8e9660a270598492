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
  // `store` may be null. It also sets the process's mesh, if `mesh_request` has any axes.
  Client(const Settings& settings, Mesh::Axes mesh_request, std::unique_ptr<KeyValueStore> store);

  // The executable has a replica or a partition on each of these chips.
  Executable Compile(const std::string& stablehlo, const Dims& device_ids) const;
  Executable Deserialize(const std::string& bytes) const;
  // `host` is row-major. If `is_lasting`, the plugin may go on reading it until the returned event
  // is ready. Otherwise it is free to be reused on return.
  std::pair<Buffer, Event> Upload(Chips chips, const Type& type, const Sharding& sharding,
                                  const void* host, bool is_lasting) const;

  std::string Kind(PJRT_Device* device) const;
  // Not every plugin keeps statistics.
  std::optional<MemoryStats> Memory(PJRT_Device* device) const;
  std::string Version() const;
  // Describes how the chips are connected. It is empty if the plugin does not say.
  std::string SerializedTopology() const;

  // The devices that PyTorch sees, and the chips behind each. A mesh is one device.
  int64_t device_count() const { return std::ssize(devices_) / mesh().size(); }
  Chips ChipsOf(int device) const { return std::span(devices_).subspan(device, mesh().size()); }
  std::span<const int64_t> IdsOf(int device) const {
    return std::span(ids_).subspan(device, mesh().size());
  }

  // PJRT calls each chip a device.
  const std::vector<PJRT_Device*>& devices() const { return devices_; }
  // The ids of `devices`, and those of all processes' devices. Ids are unique within the slice.
  const Dims& ids() const { return ids_; }
  const Dims& slice_ids() const { return slice_ids_; }
  const std::string& platform() const { return platform_; }

 private:
  void Start(const std::vector<PJRT_NamedValue>& options);
  Mesh MeshFor(Mesh::Axes request) const;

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
