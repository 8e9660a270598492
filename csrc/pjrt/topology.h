#pragma once

#include <map>
#include <string>

#include "base/type.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// A description of chips, such as "v6e:1x1", for compiling without the chips being present.
class Topology {
 public:
  // The plugin defines which `options` it takes.
  Topology(const std::string& plugin_path, const std::string& name,
           const std::map<std::string, std::string>& options);

  // Returns the memory of one device.
  int64_t MemoryBytes() const;

  // Compiles a program, and returns XLA's cost estimates under XLA's own names, such as "flops",
  // along with the sizes of the program's memory. No `device_ids` stand for the first device.
  std::map<std::string, double> Compile(const std::string& stablehlo, const Dims& device_ids,
                                        int optimization_level) const;

 private:
  Owned<PJRT_TopologyDescription> description_;
};

}  // namespace torch_tpu::pjrt
