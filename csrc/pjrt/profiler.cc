#include "pjrt/profiler.h"

#include <c10/util/Exception.h>

#include "pjrt/options.h"

namespace torch_tpu::pjrt {
namespace {

const profiling::Api* FindApi(const Plugin& plugin) {
  const PJRT_Extension_Base* extension = plugin.api()->extension_start;
  while (extension && extension->type != PJRT_Extension_Type_Profiler) extension = extension->next;
  TORCH_CHECK_NOT_IMPLEMENTED(extension,
                              "this PJRT plugin has no profiler, as libtpu does. "
                              "torch.profiler works on every plugin");
  return reinterpret_cast<const profiling::Extension*>(extension)->api;
}

// Trims a serialized XSpace to its whole fields, because XLA returns one byte more than the message
// has. Each field is a tag byte, a varint length, and that many bytes.
std::string_view WholeFields(std::string_view bytes) {
  size_t end = 0;
  while (end < bytes.size() && bytes[end] != 0) {
    size_t length = 0;
    for (int shift = 0; ++end < bytes.size() && shift < 64; shift += 7) {
      length |= static_cast<size_t>(bytes[end] & 0x7f) << shift;
      if ((bytes[end] & 0x80) == 0) break;
    }
    end += 1 + std::min(length, bytes.size());
  }
  return bytes.substr(0, end);
}

}  // namespace

template <typename Args>
Args Profiler::Call(profiling::Error* (*entry)(Args*), Args args) const {
  profiling::ErrorArgs failure{.error = entry(&args)};
  if (!failure.error) return args;
  api_->error_message(&failure);
  std::string message(failure.message, failure.message_size);
  api_->destroy_error(&failure);
  TORCH_CHECK(false, "the plugin's profiler failed: ", message);
}

Profiler::Profiler(const Plugin& plugin) : api_(FindApi(plugin)) {
  std::string options = ProfileOptions();
  auto created = Call(api_->create, {.options = options.data(), .options_size = options.size()});
  session_.reset(created.session, [api = api_](profiling::Session* session) {
    profiling::SessionArgs args{.session = session};
    profiling::ErrorArgs failure{.error = api->destroy(&args)};
    if (failure.error) api->destroy_error(&failure);
  });
  Call(api_->start, {.session = session_.get()});
}

std::string Profiler::Stop() {
  Call(api_->stop, {.session = session_.get()});
  auto collected = Call(api_->collect, {.session = session_.get()});
  return std::string(WholeFields({collected.bytes, collected.size}));
}

}  // namespace torch_tpu::pjrt
