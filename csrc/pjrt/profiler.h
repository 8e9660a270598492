#pragma once

#include "pjrt/plugin.h"
#include "pjrt/profiler_abi.h"

namespace torch_tpu::pjrt {

// A trace by the plugin's own profiler, which starts as this is made.
class Profiler {
 public:
  explicit Profiler(const Plugin& plugin);

  // Returns a serialized XSpace, which is what XProf reads.
  std::string Stop();

 private:
  template <typename Args>
  Args Call(profiling::Error* (*entry)(Args*), Args args) const;

  const profiling::Api* api_;
  std::shared_ptr<profiling::Session> session_;
};

}  // namespace torch_tpu::pjrt
