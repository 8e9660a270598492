#include "pjrt/executable.h"

#include "base/metrics.h"

namespace torch_tpu::pjrt {

Executable::Executable(Plugin plugin, PJRT_LoadedExecutable* loaded) : loaded_(plugin, loaded) {
  Owned<PJRT_Executable> unloaded = Unloaded();
  result_count_ =
      PJRT_CALL(plugin, Executable_NumOutputs, .executable = unloaded.get()).num_outputs;
  try {
    temporary_bytes_ =
        PJRT_CALL(plugin, Executable_GetCompiledMemoryStats, .executable = unloaded.get())
            .temp_size_in_bytes;
  } catch (const c10::Error&) {
    // Some plugins lack the call, and others have no answer for a deserialized program.
    temporary_bytes_ = 0;
  }
}

Executable::Launch Executable::Execute(PJRT_Device* device,
                                       const std::vector<PJRT_Buffer*>& arguments,
                                       const std::vector<int64_t>& kept, int launch_id) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = launch_id,
                              .non_donatable_input_indices = kept.data(),
                              .num_non_donatable_input_indices = kept.size()};
  std::vector<PJRT_Buffer*> results(result_count_);
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** result_list = results.data();
  PJRT_Event* done = nullptr;
  const Plugin& plugin = loaded_.plugin();
  PJRT_CALL(plugin, LoadedExecutable_Execute, .executable = loaded_.get(), .options = &options,
            .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
            .output_lists = &result_list, .device_complete_events = &done,
            .execute_device = device);
  ++metrics().executions;

  Launch launch{.done = Event(plugin, done)};
  launch.results.reserve(results.size());
  for (PJRT_Buffer* result : results) launch.results.emplace_back(plugin, result);
  return launch;
}

std::string Executable::Serialize() const {
  Owned<PJRT_Executable> unloaded = Unloaded();
  auto serialized = PJRT_CALL(loaded_.plugin(), Executable_Serialize, .executable = unloaded.get());
  std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      serialized.serialized_executable, serialized.serialized_executable_deleter);
  return {serialized.serialized_bytes, serialized.serialized_bytes_size};
}

Owned<PJRT_Executable> Executable::Unloaded() const {
  const Plugin& plugin = loaded_.plugin();
  auto got = PJRT_CALL(plugin, LoadedExecutable_GetExecutable, .loaded_executable = loaded_.get());
  return {plugin, got.executable};
}

}  // namespace torch_tpu::pjrt
