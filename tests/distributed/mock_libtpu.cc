// A mock of libtpu that wraps XLA's CPU plugin, at WRAPPED_PLUGIN. A new client exchanges a value
// with the next task through the key-value callbacks, and puts the answer in MOCK_* variables.
#include <dlfcn.h>
#include <pjrt_c_api.h>

#include <algorithm>
#include <cstdlib>
#include <string>

namespace {

PJRT_Api api;
PJRT_Client_Create* create;

PJRT_CallbackError note_error = [](PJRT_Error_Code code, const char*, size_t) -> PJRT_Error* {
  setenv("MOCK_ERROR_CODE", std::to_string(code).c_str(), 1);
  return nullptr;
};

void Greet(const PJRT_Client_Create_Args& client) {
  std::string task = std::getenv("CLOUD_TPU_TASK_ID");
  PJRT_KeyValuePutCallback_Args put{.key = task.data(),
                                    .key_size = task.size(),
                                    .value = task.data(),
                                    .value_size = task.size(),
                                    .callback_error = &note_error,
                                    .user_arg = client.kv_put_user_arg};
  client.kv_put_callback(&put);

  std::string addresses = std::getenv("TPU_PROCESS_ADDRESSES");
  std::string next =
      std::to_string((std::stoi(task) + 1) % (std::ranges::count(addresses, ',') + 1));
  PJRT_KeyValueGetCallback_Args get{.key = next.data(),
                                    .key_size = next.size(),
                                    .timeout_in_ms = 100'000,
                                    .callback_error = &note_error,
                                    .user_arg = client.kv_get_user_arg};
  client.kv_get_callback(&get);
  setenv("MOCK_HEARD", std::string(get.value, get.value_size).c_str(), 1);
  get.value_deleter_callback(get.value);

  PJRT_KeyValueTryGetCallback_Args missing{.key = "?",
                                           .key_size = 1,
                                           .callback_error = &note_error,
                                           .user_arg = client.kv_try_get_user_arg};
  client.kv_try_get_callback(&missing);
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  void* plugin = dlopen(std::getenv("WRAPPED_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
  api = *reinterpret_cast<const PJRT_Api* (*)()>(dlsym(plugin, "GetPjrtApi"))();
  create = api.PJRT_Client_Create;
  api.PJRT_Client_Create = [](PJRT_Client_Create_Args* args) {
    if (args->kv_put_callback) Greet(*args);
    // One chip is visible.
    PJRT_NamedValue count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                          .name = "cpu_device_count",
                          .name_size = 16,
                          .type = PJRT_NamedValue_kInt64,
                          .int64_value = 1,
                          .value_size = 1};
    args->create_options = &count;
    args->num_options = 1;
    return create(args);
  };
  return &api;
}
