#pragma once

#include <map>
#include <string>

#include "base/type.h"

namespace torch_tpu::pjrt {

// Compiles for chips that need not be present, such as "v6e:1x1", and throws if that fails. Returns
// the compiler's estimates by its own names, such as "flops", and the sizes of the program's
// memory.
std::map<std::string, double> CompileForTopology(const std::string& plugin_path,
                                                 const std::string& topology,
                                                 const std::string& stablehlo,
                                                 const Dims& device_ids);

}  // namespace torch_tpu::pjrt
