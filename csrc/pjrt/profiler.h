#pragma once

#include "pjrt/plugin.h"
#include "pjrt/profiler_abi.h"

namespace torch_tpu::pjrt {

// A session of the plugin's own profiler. The constructor starts it.
class Profiler {
 public:
  explicit Profiler(const Plugin& plugin);

  // Ends the session and returns a serialized XSpace, which is the format that XProf reads.
  std::string Stop();

 private:
  template <typename Args>
  Args Call(profiling::Error* (*entry)(Args*), Args args) const;

  const profiling::Api* api_;
  std::shared_ptr<profiling::Session> session_;
};

}  // namespace torch_tpu::pjrt
