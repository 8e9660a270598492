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

Executable::Launch Executable::Execute(Chips chips, const Call& call) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = call.launch_id,
                              .non_donatable_input_indices = call.kept.data(),
                              .num_non_donatable_input_indices = call.kept.size()};
  // PJRT takes a list of arguments and a list of results for each chip.
  size_t row_size = call.arguments.size() + result_count_;
  std::vector<PJRT_Buffer*> table(chips.size() * row_size);
  c10::SmallVector<PJRT_Buffer* const*, 8> argument_lists;
  c10::SmallVector<PJRT_Buffer**, 8> result_lists;
  for (size_t chip = 0; chip < chips.size(); ++chip) {
    PJRT_Buffer** next = table.data() + chip * row_size;
    argument_lists.push_back(next);
    for (const Buffer* argument : call.arguments) *next++ = argument->shard(chip);
    result_lists.push_back(next);
  }
  c10::SmallVector<PJRT_Event*, 8> events(chips.size());
  const Plugin& plugin = loaded_.plugin();
  PJRT_CALL(plugin, LoadedExecutable_Execute, .executable = loaded_.get(), .options = &options,
            .argument_lists = argument_lists.data(), .num_devices = chips.size(),
            .num_args = call.arguments.size(), .output_lists = result_lists.data(),
            .device_complete_events = events.data(),
            .execute_device = chips.size() == 1 ? chips[0] : nullptr);
  ++metrics().executions;

  Launch launch;
  for (PJRT_Event* event : events) launch.done.Add(plugin, event);
  launch.results.reserve(result_count_);
  for (size_t i = 0; i < result_count_; ++i) {
    Buffer& result =
        launch.results.emplace_back(i < call.shardings.size() ? call.shardings[i] : Sharding());
    for (PJRT_Buffer** list : result_lists) result.AddShard(plugin, list[i]);
  }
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
