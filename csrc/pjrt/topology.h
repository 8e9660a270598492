#pragma once

#include <map>
#include <string>

#include "base/type.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// Chips that need not be present, such as "v6e:1x1".
class Topology {
 public:
  Topology(const std::string& plugin_path, const std::string& name);

  // Of one device.
  int64_t MemoryBytes() const;

  // Returns the compiler's estimates by its own names, such as "flops", and the sizes of the
  // program's memory.
  std::map<std::string, double> Compile(const std::string& stablehlo, const Dims& device_ids,
                                        int optimization_level) const;

 private:
  Owned<PJRT_TopologyDescription> description_;
};

}  // namespace torch_tpu::pjrt
