// Makes the mistakes that the CPU plugin forgives, and prints the strict plugin's responses.
#include <array>
#include <iostream>
#include <vector>

#include "plugin/rules.h"

extern "C" const PJRT_Api* GetPjrtApi();
extern "C" strict::Numbers* strict_numbers();

namespace {

// In this program, `cpu` is the strict plugin.
const PJRT_Api* cpu = GetPjrtApi();

template <typename Args>
Args Call(PJRT_Error* (*entry)(Args*), Args args) {
  PJRT_Error_Message_Args text{.error = entry(&args)};
  if (!text.error) return args;
  cpu->PJRT_Error_Message(&text);
  std::cout << std::string(text.message, text.message_size) << "\n";
  return args;
}

using Matrix = std::array<int, 6>;

class Device {
 public:
  Device() {
    CPU_CALL(Plugin_Initialize);
    client_ = CPU_CALL(Client_Create).client;
    device_ = CPU_CALL(Client_AddressableDevices, .client = client_).addressable_devices[0];
  }

  PJRT_Buffer* Upload(const Matrix& host, PJRT_Buffer_Type type = PJRT_Buffer_Type_S32) const {
    std::array<int64_t, 2> shape = {2, 3};
    return CPU_CALL(
               Client_BufferFromHostBuffer, .client = client_, .data = host.data(), .type = type,
               .dims = shape.data(), .num_dims = 2,
               .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes,
               .device = device_)
        .buffer;
  }

  void Add(PJRT_Buffer* donated, PJRT_Buffer* other) const {
    std::string text =
        "func.func @main(%0: tensor<2x3xi32> {tf.aliasing_output = 0 : i32}, %1: tensor<2x3xi32>) "
        "-> (tensor<2x3xi32>) {\n"
        "%2 = stablehlo.add %0, %1 : tensor<2x3xi32>\nreturn %2 : tensor<2x3xi32>\n}";
    PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                         .code = text.data(),
                         .code_size = text.size(),
                         .format = "mlir",
                         .format_size = 4};
    std::string portable = "\x1a\x04\x20\x01\x28\x01\x20\x01";
    auto compiled =
        CPU_CALL(Client_Compile, .client = client_, .program = &program,
                 .compile_options = portable.data(), .compile_options_size = portable.size());
    PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
    std::array inputs = {donated, other};
    PJRT_Buffer* output = nullptr;
    PJRT_Buffer* const* input_list = inputs.data();
    PJRT_Buffer** output_list = &output;
    CPU_CALL(LoadedExecutable_Execute, .executable = compiled.executable, .options = &options,
             .argument_lists = &input_list, .num_devices = 1, .num_args = 2,
             .output_lists = &output_list, .execute_device = device_);
  }

 private:
  PJRT_Client* client_;
  PJRT_Device* device_;
};

PJRT_Event* Download(PJRT_Buffer* buffer, Matrix& host) {
  return CPU_CALL(Buffer_ToHostBuffer, .src = buffer, .dst = host.data(), .dst_size = sizeof(host))
      .event;
}

}  // namespace

int main() {
  Device device;
  Matrix host = {1, 2, 3, 4, 5, 6}, changing = host, first{}, second{};
  strict_numbers()->delay_microseconds = 100'000'000;
  PJRT_Buffer* buffer = device.Upload(host);
  Download(buffer, first);
  PJRT_Event* done = Download(device.Upload(changing), second);
  changing[0] = 9;
  std::cout << "before the download ends: " << (first[0] == 1 ? "there" : "hidden") << "\n";
  strict_numbers()->delay_microseconds = 0;
  CPU_CALL(Event_Await, .event = done);
  std::cout << "with no layout:";
  for (int element : first) std::cout << " " << element;
  std::cout << "\nwith a late change to the host's memory: " << second[0] << "\n";
  std::cout << "device pointers: " << (cpu->PJRT_Buffer_UnsafePointer ? "some" : "none") << "\n";

  Call(cpu->PJRT_Buffer_IsDeleted, {.buffer = buffer});
  device.Add(buffer, device.Upload(host, PJRT_Buffer_Type_F32));
  device.Add(buffer, buffer);
  device.Add(buffer, device.Upload(host));
  Download(buffer, first);
  std::cout.flush();
  std::_Exit(0);
}
