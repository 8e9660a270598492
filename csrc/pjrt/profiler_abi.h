#pragma once

#include <pjrt_c_api.h>

// The binary interface of PJRT's profiler extension, whose headers the CPU plugin does not ship.
namespace torch_tpu::pjrt::profiling {

struct Session;
struct Error;

// The arguments of `error_message` and `destroy_error`. The latter reads only the fields up to
// `error`.
struct ErrorArgs {
  size_t struct_size = sizeof(ErrorArgs);
  void* unused = nullptr;
  Error* error = nullptr;
  const char* message = nullptr;
  size_t message_size = 0;
};

struct CreateArgs {
  size_t struct_size = sizeof(CreateArgs);
  const char* options = nullptr;
  size_t options_size = 0;
  Session* session = nullptr;
};

struct SessionArgs {
  size_t struct_size = sizeof(SessionArgs);
  Session* session = nullptr;
};

// The session owns the memory that `bytes` points to.
struct CollectArgs {
  size_t struct_size = sizeof(CollectArgs);
  Session* session = nullptr;
  const char* bytes = nullptr;
  size_t size = 0;
};

struct Api {
  size_t struct_size;
  void* unused;
  void (*destroy_error)(ErrorArgs*);
  void (*error_message)(ErrorArgs*);
  void* error_code;
  Error* (*create)(CreateArgs*);
  Error* (*destroy)(SessionArgs*);
  Error* (*start)(SessionArgs*);
  Error* (*stop)(SessionArgs*);
  Error* (*collect)(CollectArgs*);
};

struct Extension {
  PJRT_Extension_Base base;
  const Api* api;
};

}  // namespace torch_tpu::pjrt::profiling
