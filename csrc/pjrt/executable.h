#pragma once

#include <string>
#include <vector>

#include "pjrt/buffer.h"

namespace torch_tpu::pjrt {

// A compiled program, loaded on the devices that it was compiled for.
class Executable {
 public:
  struct Launch {
    std::vector<Buffer> results;
    Event done;
  };

  Executable(Plugin plugin, PJRT_LoadedExecutable* loaded);

  // Starts the program on `device`. Arguments that the program aliases to results are donated,
  // except those whose indices are in `kept`.
  Launch Execute(PJRT_Device* device, const std::vector<PJRT_Buffer*>& arguments,
                 const std::vector<int64_t>& kept, int launch_id) const;
  std::string Serialize() const;

  // The scratch memory of one run, or 0 if the plugin does not say.
  int64_t temporary_bytes() const { return temporary_bytes_; }

 private:
  Owned<PJRT_Executable> Unloaded() const;

  Owned<PJRT_LoadedExecutable> loaded_;
  size_t result_count_ = 0;
  int64_t temporary_bytes_ = 0;
};

}  // namespace torch_tpu::pjrt
