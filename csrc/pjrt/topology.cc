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
                                         {"temporary bytes", memory.temp_size_in_bytes}};
  auto analysis = PJRT_CALL(plugin, Executable_GetCostAnalysis, .executable = executable.get());
  for (const PJRT_NamedValue& cost : std::span(analysis.properties, analysis.num_properties)) {
    if (cost.type == PJRT_NamedValue_kFloat) costs[{cost.name, cost.name_size}] = cost.float_value;
  }
  return costs;
}

}  // namespace

std::map<std::string, double> CompileForTopology(const std::string& plugin_path,
                                                 const std::string& topology,
                                                 const std::string& stablehlo,
                                                 const Dims& device_ids) {
  Plugin plugin(plugin_path);
  auto created = PJRT_CALL(plugin, TopologyDescription_Create, .topology_name = topology.data(),
                           .topology_name_size = topology.size());
  Owned<PJRT_TopologyDescription> chips(plugin, created.topology);
  PJRT_Program program = AsProgram(stablehlo);
  std::string options = CompileOptions("tpu", device_ids);
  auto compiled =
      PJRT_CALL(plugin, Compile, .topology = chips.get(), .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size());
  return CostsOf({plugin, compiled.executable});
}

}  // namespace torch_tpu::pjrt
