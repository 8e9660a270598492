#pragma once

#include <span>
#include <string>
#include <vector>

#include "pjrt/buffer.h"

namespace torch_tpu::pjrt {

// The chips that make one device: a single one, or all of a mesh.
using Chips = std::span<PJRT_Device* const>;

// A compiled program, loaded on the devices that it was compiled for.
class Executable {
 public:
  struct Call {
    std::vector<const Buffer*> arguments;
    // Arguments that the program aliases to results are donated, except those with these indices,
    // which are in ascending order.
    std::vector<int64_t> kept;
    // The shardings of the first results. The other results are replicated.
    std::vector<Sharding> shardings;
    int launch_id = 0;
  };
  struct Launch {
    std::vector<Buffer> results;
    Event done;
  };

  Executable(Plugin plugin, PJRT_LoadedExecutable* loaded);

  Launch Execute(Chips chips, const Call& call) const;
  std::string Serialize() const;

  // The scratch memory of one run on one chip, or 0 if the plugin does not say.
  int64_t temporary_bytes() const { return temporary_bytes_; }

 private:
  Owned<PJRT_Executable> Unloaded() const;

  Owned<PJRT_LoadedExecutable> loaded_;
  size_t result_count_ = 0;
  int64_t temporary_bytes_ = 0;
};

}  // namespace torch_tpu::pjrt
