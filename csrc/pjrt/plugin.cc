#include "pjrt/plugin.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace torch_tpu::pjrt {
namespace {

std::atomic<bool> forked = false;

const PJRT_Api* Load(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library, "cannot load the PJRT plugin ", path, " (TORCH_TPU_PLUGIN): ", dlerror());
  auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  TORCH_CHECK(get_api, path, " (TORCH_TPU_PLUGIN) is not a PJRT plugin: it has no GetPjrtApi");
  const PJRT_Api* api = get_api();
  TORCH_CHECK(api && api->pjrt_api_version.major_version == PJRT_API_MAJOR, path,
              " (TORCH_TPU_PLUGIN) does not implement version ", PJRT_API_MAJOR, " of PJRT");
  return api;
}

// Runs `release` for a destructor, which cannot report errors. A forked child skips it, because it
// must not call into the plugin.
template <typename Function>
void Release(const Function& release) noexcept {
  if (forked) return;
  try {
    release();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Plugin::Plugin(const std::string& path) : api_(Load(path)) { PJRT_CALL(*this, Plugin_Initialize); }

void Plugin::RequireEntry(const void* entry, const char* name) const {
  size_t offset = static_cast<const char*>(entry) - reinterpret_cast<const char*>(api_);
  TORCH_CHECK_NOT_IMPLEMENTED(offset < api_->struct_size && *static_cast<void* const*>(entry),
                              "the PJRT plugin lacks ", name);
}

void Plugin::Throw(PJRT_Error* error, const char* name) const {
  PJRT_Error_Message_Args text{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error};
  api_->PJRT_Error_Message(&text);
  std::string message = c10::str(name, ": ", std::string(text.message, text.message_size));
  PJRT_Error_GetCode_Args kind{.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error};
  Discard(api_->PJRT_Error_GetCode(&kind));
  Discard(error);
  PJRT_Error_Code code = kind.code;

  // An allocation that fails after the launch may come wrapped in an error with another code.
  bool lacks_memory = code == PJRT_Error_Code_RESOURCE_EXHAUSTED ||
                      message.find("Out of memory") != std::string::npos;
  TORCH_CHECK_WITH(OutOfMemoryError, !lacks_memory, "TPU out of memory. ", message);
  TORCH_CHECK_NOT_IMPLEMENTED(code != PJRT_Error_Code_UNIMPLEMENTED, message);
  TORCH_CHECK(false, message);
}

void Plugin::Discard(PJRT_Error* error) const {
  PJRT_Error_Destroy_Args args{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error};
  if (error) api_->PJRT_Error_Destroy(&args);
}

void WatchForForks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool IsForkedChild() { return forked; }

void Destroy::operator()(PJRT_Buffer* buffer) const {
  Release([&] { PJRT_CALL(plugin, Buffer_Destroy, .buffer = buffer); });
}

void Destroy::operator()(PJRT_Client* client) const {
  Release([&] { PJRT_CALL(plugin, Client_Destroy, .client = client); });
}

void Destroy::operator()(PJRT_Event* event) const {
  Release([&] { PJRT_CALL(plugin, Event_Destroy, .event = event); });
}

void Destroy::operator()(PJRT_Executable* executable) const {
  Release([&] { PJRT_CALL(plugin, Executable_Destroy, .executable = executable); });
}

void Destroy::operator()(PJRT_LoadedExecutable* executable) const {
  Release([&] { PJRT_CALL(plugin, LoadedExecutable_Destroy, .executable = executable); });
}

void Destroy::operator()(PJRT_TopologyDescription* topology) const {
  Release([&] { PJRT_CALL(plugin, TopologyDescription_Destroy, .topology = topology); });
}

}  // namespace torch_tpu::pjrt
