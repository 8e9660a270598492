#include "pjrt/topology.h"

#include <span>

#include "pjrt/options.h"

namespace torch_tpu::pjrt {
namespace {

std::map<std::string, double> CostsOf(const Owned<PJRT_Executable>& executable) {
  const Plugin& plugin = executable.plugin();
  auto memory =
      PJRT_CALL(plugin, Executable_GetCompiledMemoryStats, .executable = executable.get());
  std::map<std::string, double> costs = {{"argument bytes", memory.argument_size_in_bytes},
                                         {"output bytes", memory.output_size_in_bytes},
                                         {"aliased bytes", memory.alias_size_in_bytes},
                                         {"temporary bytes", memory.temp_size_in_bytes},
                                         {"code bytes", memory.generated_code_size_in_bytes}};
  try {
    auto analysis = PJRT_CALL(plugin, Executable_GetCostAnalysis, .executable = executable.get());
    for (const PJRT_NamedValue& cost : std::span(analysis.properties, analysis.num_properties)) {
      if (cost.type == PJRT_NamedValue_kFloat)
        costs[{cost.name, cost.name_size}] = cost.float_value;
    }
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the CUDA plugin has no estimates.
  }
  return costs;
}

}  // namespace

Topology::Topology(const std::string& plugin_path, const std::string& name,
                   const std::map<std::string, std::string>& options)
    : description_(Plugin(plugin_path), nullptr) {
  std::vector<PJRT_NamedValue> values;
  values.reserve(options.size());
  for (const auto& [key, value] : options) {
    values.push_back({.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                      .name = key.data(),
                      .name_size = key.size(),
                      .type = PJRT_NamedValue_kString,
                      .string_value = value.data(),
                      .value_size = value.size()});
  }
  auto created = PJRT_CALL(description_.plugin(), TopologyDescription_Create,
                           .topology_name = name.data(), .topology_name_size = name.size(),
                           .create_options = values.data(), .num_options = values.size());
  description_.reset(created.topology);
}

int64_t Topology::MemoryBytes() const {
  const Plugin& plugin = description_.plugin();
  auto devices =
      PJRT_CALL(plugin, TopologyDescription_GetDeviceDescriptions, .topology = description_.get());
  auto found = PJRT_CALL(plugin, DeviceDescription_Attributes,
                         .device_description = devices.descriptions[0]);
  for (const PJRT_NamedValue& value : std::span(found.attributes, found.num_attributes)) {
    if (std::string_view(value.name, value.name_size) == "device_memory_bytes_limit")
      return value.int64_value;
  }
  TORCH_CHECK(false, "the plugin does not tell the size of a device's memory");
}

std::map<std::string, double> Topology::Compile(const std::string& stablehlo,
                                                const Dims& device_ids,
                                                int optimization_level) const {
  const Plugin& plugin = description_.plugin();
  PJRT_Program program = AsProgram(stablehlo);
  auto platform =
      PJRT_CALL(plugin, TopologyDescription_PlatformName, .topology = description_.get());
  std::string options =
      CompileOptions({platform.platform_name, platform.platform_name_size}, stablehlo,
                     device_ids.empty() ? Dims{0} : device_ids, optimization_level);
  auto compiled =
      PJRT_CALL(plugin, Compile, .topology = description_.get(), .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size());
  return CostsOf({plugin, compiled.executable});
}

}  // namespace torch_tpu::pjrt
