// Makes the mistakes that the CPU plugin forgives, and prints the strict plugin's responses.
#include <array>
#include <iostream>
#include <numeric>
#include <vector>

#include "plugin/rules.h"

extern "C" const PJRT_Api* GetPjrtApi();
extern "C" strict::Numbers* strict_numbers();
extern "C" void strict_fail(const char* kind, int64_t nth);
extern "C" void strict_reset_peak();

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
using Buffers = std::vector<PJRT_Buffer*>;

constexpr size_t kDevices = 4;

// These are serialized CompileOptionsProtos. The second has four partitions, which Shardy divides.
const std::string kPortable = "\x1a\x04\x20\x01\x28\x01\x20\x01";
const std::string kPartitioned = "\x1a\x09\x20\x01\x28\x04\x30\x01\x98\x01\x01";

const std::string kAdd = R"(func.func @main(%0: tensor<2x3xi32> {tf.aliasing_output = 0 : i32}, )"
                         R"(%1: tensor<2x3xi32>) -> (tensor<2x3xi32>) {
  %2 = stablehlo.add %0, %1 : tensor<2x3xi32>
  return %2 : tensor<2x3xi32>
})";

const std::string kTiles = R"({sdy.sharding = #sdy.sharding<@mesh, [{"a0"}, {"a1"}]>)";

// Returns a program that adds the second matrix, upside down, to the first. So devices exchange
// data.
std::string AddFlipped(const std::string& second_sharding) {
  return R"(module attributes {mhlo.num_partitions = 4 : i32} { sdy.mesh @mesh = <["a0"=2, "a1"=2]>)"
         " func.func @main(%0: tensor<4x6xi32> " +
         kTiles +
         ", tf.aliasing_output = 0 : i32}, "
         "%1: tensor<4x6xi32> " +
         second_sharding + "}) -> (tensor<4x6xi32> " + kTiles + R"(}) {
  %2 = stablehlo.reverse %1, dims = [0] : tensor<4x6xi32>
  %3 = stablehlo.add %0, %2 : tensor<4x6xi32>
  return %3 : tensor<4x6xi32>
}})";
}

struct Launch {
  std::array<PJRT_Buffer*, kDevices> results{};
  std::array<PJRT_Event*, kDevices> done{};
};

class Client {
 public:
  Client() {
    CPU_CALL(Plugin_Initialize);
    std::string name = "cpu_device_count";
    PJRT_NamedValue count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                          .name = name.data(),
                          .name_size = name.size(),
                          .type = PJRT_NamedValue_kInt64,
                          .int64_value = kDevices,
                          .value_size = 1};
    client_ = CPU_CALL(Client_Create, .create_options = &count, .num_options = 1).client;
    devices_ = CPU_CALL(Client_AddressableDevices, .client = client_).addressable_devices;
  }

  PJRT_Device* device(size_t index) const { return devices_[index]; }

  PJRT_Buffer* Upload(const int* host, PJRT_Buffer_Type type = PJRT_Buffer_Type_S32,
                      size_t index = 0, const std::vector<int64_t>& strides = {}) const {
    std::array<int64_t, 2> shape = {2, 3};
    return CPU_CALL(
               Client_BufferFromHostBuffer, .client = client_, .data = host, .type = type,
               .dims = shape.data(), .num_dims = 2, .byte_strides = strides.data(),
               .num_byte_strides = strides.size(),
               .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes,
               .device = device(index))
        .buffer;
  }

  // Gives each device its quarter of a matrix of 4 by 6, once for each of two arguments.
  std::vector<Buffers> UploadTiles(const int* host) const {
    std::vector<Buffers> lists(kDevices);
    for (size_t d = 0; d < kDevices; ++d) {
      const int* corner = host + d / 2 * 12 + d % 2 * 3;
      while (lists[d].size() < 2)
        lists[d].push_back(Upload(corner, PJRT_Buffer_Type_S32, d, {24, 4}));
    }
    return lists;
  }

  PJRT_LoadedExecutable* Compile(std::string text, const std::string& options) const {
    PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                         .code = text.data(),
                         .code_size = text.size(),
                         .format = "mlir",
                         .format_size = 4};
    return CPU_CALL(Client_Compile, .client = client_, .program = &program,
                    .compile_options = options.data(), .compile_options_size = options.size())
        .executable;
  }

  PJRT_LoadedExecutable* Reload(PJRT_LoadedExecutable* loaded) const {
    auto unloaded = CPU_CALL(LoadedExecutable_GetExecutable, .loaded_executable = loaded);
    auto saved = CPU_CALL(Executable_Serialize, .executable = unloaded.executable);
    return CPU_CALL(Executable_DeserializeAndLoad, .client = client_,
                    .serialized_executable = saved.serialized_bytes,
                    .serialized_executable_size = saved.serialized_bytes_size)
        .loaded_executable;
  }

 private:
  PJRT_Client* client_;
  PJRT_Device* const* devices_;
};

Launch Execute(PJRT_LoadedExecutable* executable, const std::vector<Buffers>& arguments,
               PJRT_Device* device = nullptr) {
  Launch launch;
  std::array<PJRT_Buffer* const*, kDevices> input_lists{};
  std::array<PJRT_Buffer**, kDevices> output_lists{};
  for (size_t d = 0; d < arguments.size(); ++d) {
    input_lists[d] = arguments[d].data();
    output_lists[d] = &launch.results[d];
  }
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  CPU_CALL(LoadedExecutable_Execute, .executable = executable, .options = &options,
           .argument_lists = input_lists.data(), .num_devices = arguments.size(), .num_args = 2,
           .output_lists = output_lists.data(), .device_complete_events = launch.done.data(),
           .execute_device = device);
  return launch;
}

PJRT_Event* Download(PJRT_Buffer* buffer, Matrix& host) {
  return CPU_CALL(Buffer_ToHostBuffer, .src = buffer, .dst = host.data(), .dst_size = sizeof(host))
      .event;
}

void MisuseOneDevice(const Client& client) {
  Matrix host = {1, 2, 3, 4, 5, 6}, changing = host, first{}, second{};
  strict_numbers()->delay_microseconds = 100'000'000;
  PJRT_Buffer* buffer = client.Upload(host.data());
  Download(buffer, first);
  PJRT_Event* done = Download(client.Upload(changing.data()), second);
  changing[0] = 9;
  std::cout << "before the download ends: " << (first[0] == 1 ? "there" : "hidden") << "\n";
  strict_numbers()->delay_microseconds = 0;
  CPU_CALL(Event_Await, .event = done);
  std::cout << "with no layout:";
  for (int element : first) std::cout << " " << element;
  std::cout << "\nwith a late change to the host's memory: " << second[0] << "\n";
  std::cout << "device pointers: " << (cpu->PJRT_Buffer_UnsafePointer ? "some" : "none") << "\n";

  Call(cpu->PJRT_Buffer_IsDeleted, {.buffer = buffer});
  PJRT_LoadedExecutable* add = client.Compile(kAdd, kPortable);
  Execute(add, {{buffer, client.Upload(host.data(), PJRT_Buffer_Type_F32)}}, client.device(0));
  Execute(add, {{buffer, buffer}}, client.device(0));
  Execute(add, {{buffer, client.Upload(host.data())}}, client.device(0));
  Download(buffer, first);
}

void MisuseTheMesh(const Client& client) {
  client.Compile(AddFlipped("{"), kPartitioned);
  client.Compile(AddFlipped(R"({sdy.sharding = #sdy.sharding<@mesh, [{}, {"a0", "a1"}]>)"),
                 kPartitioned);
  PJRT_LoadedExecutable* add = client.Reload(client.Compile(AddFlipped(kTiles), kPartitioned));
  std::array<int, 24> host{};
  std::iota(host.begin(), host.end(), 0);
  client.Upload(host.data(), PJRT_Buffer_Type_S32, 0, {4});

  std::vector<Buffers> tiles = client.UploadTiles(host.data());
  client.Upload(host.data(), PJRT_Buffer_Type_S32, 3);
  std::cout << "bytes:";
  for (size_t d = 0; d < kDevices; ++d)
    std::cout << " " << CPU_CALL(Device_MemoryStats, .device = client.device(d)).bytes_in_use;
  strict::Numbers& numbers = *strict_numbers();
  std::cout << ", in all " << numbers.bytes_in_use << ", at most " << numbers.fullest_bytes_in_use
            << "\n";
  int64_t usual = numbers.bytes_limit.exchange(72);
  client.Upload(host.data(), PJRT_Buffer_Type_S32, 3);
  PJRT_Buffer* passing = client.Upload(host.data(), PJRT_Buffer_Type_S32, 2);
  numbers.bytes_limit = usual;

  Execute(add, {tiles[0]}, client.device(0));
  Execute(add, {tiles[0], tiles[1]});
  Execute(add, {tiles[0], tiles[1], tiles[3], tiles[2]});
  Execute(add, {tiles[0], tiles[1], {passing, passing}, tiles[3]});
  Launch launch = Execute(add, tiles);
  for (PJRT_Buffer* result : launch.results) {
    Matrix tile{};
    CPU_CALL(Event_Await, .event = Download(result, tile));
    std::cout << "tile:";
    for (int element : tile) std::cout << " " << element;
    std::cout << "\n";
  }
  CPU_CALL(Buffer_ReadyEvent, .buffer = tiles[3][0]);
  bool had_scratch = numbers.fullest_peak_bytes > 72;
  strict_reset_peak();
  std::cout << "peak: " << (had_scratch ? "higher" : "the same") << ", then "
            << numbers.fullest_peak_bytes << "\n";

  strict_fail("late_execution", 1);
  for (PJRT_Event* done : Execute(add, client.UploadTiles(host.data())).done)
    CPU_CALL(Event_Await, .event = done);
}

}  // namespace

int main(int /*count*/, char** arguments) {
  (arguments[1] == std::string("mesh") ? MisuseTheMesh : MisuseOneDevice)(Client());
  std::cout.flush();
  std::_Exit(0);
}
