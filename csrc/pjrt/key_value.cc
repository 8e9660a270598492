#include "pjrt/key_value.h"

#include <algorithm>

namespace torch_tpu::pjrt {
namespace {

template <typename Args>
PJRT_Error* Fail(const Args& args, PJRT_Error_Code code, const std::string& message) {
  return (*args.callback_error)(code, message.data(), message.size());
}

// Runs `action` for one of the plugin's callbacks. An exception becomes a PJRT error, because none
// may unwind through the plugin.
template <typename Args, typename Action>
PJRT_Error* WithStore(Args& args, const Action& action) {
  try {
    return action(*static_cast<KeyValueStore*>(args.user_arg),
                  std::string(args.key, args.key_size));
  } catch (const std::exception& error) {
    return Fail(args, PJRT_Error_Code_UNAVAILABLE, error.what());
  }
}

template <typename Args>
PJRT_Error* Get(Args& args, int milliseconds, PJRT_Error_Code if_missing) {
  return WithStore(args, [&](KeyValueStore& store, const std::string& key) -> PJRT_Error* {
    std::optional<std::string> value = store.get(key, std::chrono::milliseconds(milliseconds));
    if (!value) return Fail(args, if_missing, "no process has set " + key);
    args.value = new char[value->size()];
    args.value_size = value->copy(args.value, value->size());
    args.value_deleter_callback = [](char* bytes) { delete[] bytes; };
    return nullptr;
  });
}

}  // namespace

void KeyValueStore::InstallCallbacks(PJRT_Client_Create_Args& args) {
  args.kv_put_user_arg = args.kv_get_user_arg = args.kv_try_get_user_arg = this;
  args.kv_put_callback = [](PJRT_KeyValuePutCallback_Args* call) {
    return WithStore(*call, [&](KeyValueStore& store, const std::string& key) -> PJRT_Error* {
      store.put(key, {call->value, call->value_size});
      return nullptr;
    });
  };
  args.kv_get_callback = [](PJRT_KeyValueGetCallback_Args* call) {
    return Get(*call, call->timeout_in_ms, PJRT_Error_Code_DEADLINE_EXCEEDED);
  };
  args.kv_try_get_callback = [](PJRT_KeyValueTryGetCallback_Args* call) {
    return Get(*call, 0, PJRT_Error_Code_NOT_FOUND);
  };
}

}  // namespace torch_tpu::pjrt
