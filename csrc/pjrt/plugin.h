#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <memory>
#include <string>

namespace torch_tpu::pjrt {

// A loaded PJRT library. Libraries are never unloaded, so this is only a handle.
class Plugin {
 public:
  explicit Plugin(const std::string& path);

  // Calls an entry of the plugin's API, and returns `args` with the outputs filled in, or throws.
  // Use it through PJRT_CALL.
  template <typename Args>
  Args Call(PJRT_Error* (*const& entry)(Args*), const char* name, Args args) const {
    RequireEntry(static_cast<const void*>(&entry), name);
    if (PJRT_Error* error = entry(&args)) Throw(error, name);
    return args;
  }

  void Discard(PJRT_Error* error) const;
  const PJRT_Api* api() const { return api_; }

 private:
  void RequireEntry(const void* entry, const char* name) const;
  [[noreturn]] void Throw(PJRT_Error* error, const char* name) const;

  const PJRT_Api* api_;
};

#define PJRT_CALL(plugin, name, ...)                        \
  (plugin).Call((plugin).api()->PJRT_##name, "PJRT_" #name, \
                PJRT_##name##_Args{.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__})

// A plugin's threads do not survive a fork, so a child must not call into it.
void WatchForForks();
bool IsForkedChild();

// The deleter of Owned, which destroys an object through the plugin that made it.
struct Destroy {
  Plugin plugin;
  void operator()(PJRT_Buffer* buffer) const;
  void operator()(PJRT_Client* client) const;
  void operator()(PJRT_Event* event) const;
  void operator()(PJRT_Executable* executable) const;
  void operator()(PJRT_LoadedExecutable* executable) const;
  void operator()(PJRT_TopologyDescription* topology) const;
};

template <typename T>
class Owned : public std::unique_ptr<T, Destroy> {
 public:
  Owned(Plugin plugin, T* object) : std::unique_ptr<T, Destroy>(object, Destroy{plugin}) {}
  const Plugin& plugin() const { return this->get_deleter().plugin; }
};

}  // namespace torch_tpu::pjrt
