// Wraps XLA's CPU plugin to add PJRT_Executable_OutputMemoryKinds, which the plugin lacks and
// TorchTPU's torch.compile needs. The environment variable WRAPPED_PLUGIN holds the plugin's path.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

PJRT_Api api;

PJRT_Error* OutputMemoryKinds(PJRT_Executable_OutputMemoryKinds_Args* args) {
  constexpr size_t kMostOutputs = 1 << 16;
  constexpr std::string_view kKind = "device";
  static const std::vector<const char*> kinds(kMostOutputs, kKind.data());
  static const std::vector<size_t> sizes(kMostOutputs, kKind.size());
  PJRT_Executable_NumOutputs_Args count{.struct_size = PJRT_Executable_NumOutputs_Args_STRUCT_SIZE,
                                        .executable = args->executable};
  if (PJRT_Error* error = api.PJRT_Executable_NumOutputs(&count)) return error;
  args->num_outputs = count.num_outputs;
  args->memory_kinds = kinds.data();
  args->memory_kind_sizes = sizes.data();
  return nullptr;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  void* plugin = dlopen(std::getenv("WRAPPED_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
  if (!plugin) return nullptr;
  api = *reinterpret_cast<const PJRT_Api* (*)()>(dlsym(plugin, "GetPjrtApi"))();
  api.PJRT_Executable_OutputMemoryKinds = OutputMemoryKinds;
  return &api;
}
