// A PJRT plugin that computes as XLA's CPU plugin does, and forgives as little as the API allows.
// The plugin has only the calls below. STRICT_LACKS names calls to leave out, and STRICT_VERSION
// sets the plugin's version.
#include <dlfcn.h>

#include <csignal>

#include "pjrt/profiler_abi.h"
#include "programs.h"

namespace strict {
namespace {

namespace profiling = torch_tpu::pjrt::profiling;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

PJRT_Error* Answer(const std::string& name, bool has_right_size,
                   const std::function<void()>& call) {
  // These calls do their work before they fail, since a caller has no way to retry them.
  bool fails_after = name.ends_with("_Destroy") || name == "Event_Await";
  std::optional<Failure> failure = FailureOf([&] {
    Require(has_right_size, name + " has the wrong struct_size");
    if (!fails_after && name != "Event_IsReady") MaybeFail(name);
    call();
    if (fails_after) MaybeFail(name);
  });
  return failure ? NewError(*failure) : nullptr;
}

#define PROVIDE(name, ...)                                                   \
  if (Variable("STRICT_LACKS").find(#name) == std::string::npos)             \
  api.PJRT_##name = [](PJRT_##name##_Args* given) {                          \
    auto& args = *given;                                                     \
    return Answer(#name, args.struct_size == PJRT_##name##_Args_STRUCT_SIZE, \
                  [&] { __VA_ARGS__; });                                     \
  }
#define FORWARD(name) PROVIDE(name, Check(cpu->PJRT_##name(&args)))

void ProvideErrors(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) {
    delete reinterpret_cast<Error*>(args->error);
  };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    const std::string& message = reinterpret_cast<const Error*>(args->error)->failure.message;
    args->message = message.data();
    args->message_size = message.size();
  };
  PROVIDE(Error_GetCode, args.code = reinterpret_cast<const Error*>(args.error)->failure.code);
}

void Version(PJRT_Client_PlatformVersion_Args& args) {
  static const std::string& version = *new std::string("strict " + Variable("STRICT_VERSION"));
  args.platform_version = version.data();
  args.platform_version_size = version.size();
}

void ProvideClient(PJRT_Api& api) {
  // Like libtpu, the plugin takes over SIGTERM, which tells a job that it is being preempted.
  PROVIDE(Plugin_Initialize, std::signal(SIGTERM, SIG_DFL);
          Check(cpu->PJRT_Plugin_Initialize(&args)));
  FORWARD(Client_Create);
  FORWARD(Client_Destroy);
  FORWARD(Client_PlatformName);
  FORWARD(Client_AddressableDevices);
  FORWARD(Client_Devices);
  FORWARD(Device_GetDescription);
  FORWARD(DeviceDescription_Id);
  FORWARD(DeviceDescription_Kind);
  PROVIDE(Client_PlatformVersion, Version(args));
  PROVIDE(Device_MemoryStats, MemoryStats(args));
}

void ProvideBuffers(PJRT_Api& api) {
  PROVIDE(Event_IsReady, IsReady(args));
  PROVIDE(Event_Await, Await(args));
  PROVIDE(Event_OnReady, OnReady(args));
  PROVIDE(Event_Destroy, DestroyEvent(args));
  PROVIDE(Client_BufferFromHostBuffer, Upload(args));
  PROVIDE(Buffer_ToHostBuffer, Download(args));
  PROVIDE(Buffer_CopyToDevice, CopyToDevice(args));
  PROVIDE(Buffer_ReadyEvent, ReadyEvent(args));
  PROVIDE(Buffer_IsDeleted, IsDeleted(args));
  PROVIDE(Buffer_Destroy, DestroyBuffer(args));
}

void ProvidePrograms(PJRT_Api& api) {
  PROVIDE(Client_Compile, Compile(args));
  PROVIDE(Executable_Serialize, Serialize(args));
  PROVIDE(Executable_DeserializeAndLoad, Deserialize(args));
  PROVIDE(LoadedExecutable_Execute, Execute(args));
  PROVIDE(LoadedExecutable_GetExecutable,
          args.executable = NewExecutable<PJRT_Executable>(ProgramOf(args.loaded_executable)));
  PROVIDE(Executable_NumOutputs,
          args.num_outputs = ProgramOf(args.executable)->signature.results.size());
  PROVIDE(Executable_GetCompiledMemoryStats,
          args.temp_size_in_bytes = ProgramOf(args.executable)->stats.temp_size_in_bytes);
  PROVIDE(Executable_Destroy, delete reinterpret_cast<Executable*>(args.executable));
  PROVIDE(LoadedExecutable_Destroy, delete reinterpret_cast<Executable*>(args.executable));
}

// Every trace is an XSpace with only a host's name, and then the spare byte that XLA adds.
PJRT_Extension_Base* Profiler() {
  auto accept = [](auto* /*args*/) -> profiling::Error* { return nullptr; };
  static const profiling::Api api = {
      .struct_size = sizeof(api),
      .create = accept,
      .destroy = accept,
      .start = accept,
      .stop = accept,
      .collect = [](profiling::CollectArgs* args) -> profiling::Error* {
        args->bytes = "\x22\x06strict";
        args->size = std::strlen(args->bytes) + 1;
        return nullptr;
      }};
  static profiling::Extension extension = {
      {.struct_size = sizeof(extension), .type = PJRT_Extension_Type_Profiler}, &api};
  return &extension.base;
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api provided = [] {
    void* library = dlopen(Variable("WRAPPED_PLUGIN").c_str(), RTLD_NOW | RTLD_LOCAL);
    cpu = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
    PJRT_Api api{.struct_size = PJRT_Api_STRUCT_SIZE,
                 .extension_start = Profiler(),
                 .pjrt_api_version = cpu->pjrt_api_version};
    for (auto* provide : {ProvideErrors, ProvideClient, ProvideBuffers, ProvidePrograms})
      provide(api);
    return api;
  }();
  return &provided;
}

// Tests call these functions through ctypes.
extern "C" Numbers* strict_numbers() { return &numbers; }

extern "C" void strict_reset_peak() { Memory::ResetPeak(); }

extern "C" const char* strict_kinds_seen() { return faults.seen.c_str(); }

extern "C" void strict_fail(const char* kind, int64_t nth) {
  std::scoped_lock lock(faults.mutex);
  faults.chosen = kind;
  numbers.calls_until_fault = nth;
}

}  // namespace strict
