#include "pjrt/client.h"

#include <atomic>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <map>
#include <span>

#include "base/activity.h"
#include "base/metrics.h"
#include "base/settings.h"
#include "pjrt/cpu_products.h"
#include "pjrt/options.h"
#include "pjrt/shards.h"

namespace torch_tpu::pjrt {
namespace {

std::atomic<bool> started = false;

PJRT_Buffer_Type ElementType(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::Bool:            return PJRT_Buffer_Type_PRED;
    case DType::Char:            return PJRT_Buffer_Type_S8;
    case DType::Short:           return PJRT_Buffer_Type_S16;
    case DType::Int:             return PJRT_Buffer_Type_S32;
    case DType::Long:            return PJRT_Buffer_Type_S64;
    case DType::Byte:            return PJRT_Buffer_Type_U8;
    case DType::UInt16:          return PJRT_Buffer_Type_U16;
    case DType::UInt32:          return PJRT_Buffer_Type_U32;
    case DType::UInt64:          return PJRT_Buffer_Type_U64;
    case DType::Half:            return PJRT_Buffer_Type_F16;
    case DType::BFloat16:        return PJRT_Buffer_Type_BF16;
    case DType::Float:           return PJRT_Buffer_Type_F32;
    case DType::Double:          return PJRT_Buffer_Type_F64;
    case DType::ComplexFloat:    return PJRT_Buffer_Type_C64;
    case DType::ComplexDouble:   return PJRT_Buffer_Type_C128;
    case DType::Float8_e5m2:     return PJRT_Buffer_Type_F8E5M2;
    case DType::Float8_e4m3fn:   return PJRT_Buffer_Type_F8E4M3FN;
    case DType::Float8_e5m2fnuz: return PJRT_Buffer_Type_F8E5M2FNUZ;
    case DType::Float8_e4m3fnuz: return PJRT_Buffer_Type_F8E4M3FNUZ;
    case DType::Float8_e8m0fnu:  return PJRT_Buffer_Type_U8;  // Programs work on its bits.
    // clang-format on
    default:
      TORCH_CHECK_TYPE(false, "the tpu device does not support the dtype ", dtype);
  }
}

// libtpu takes over SIGINT and SIGTERM as it starts. A job needs its own handlers for them, to save
// its state when it is preempted.
class KeptSignals {
 public:
  KeptSignals() {
    for (auto& [number, action] : actions_) sigaction(number, nullptr, &action);
  }
  KeptSignals(const KeptSignals&) = delete;
  KeptSignals& operator=(const KeptSignals&) = delete;
  ~KeptSignals() {
    for (const auto& [number, action] : actions_) sigaction(number, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> actions_ = {{SIGINT, {}}, {SIGTERM, {}}};
};

PJRT_DeviceDescription* Describe(const Plugin& plugin, PJRT_Device* device) {
  return PJRT_CALL(plugin, Device_GetDescription, .device = device).device_description;
}

Dims ReadIds(const Plugin& plugin, std::span<PJRT_Device* const> devices) {
  Dims ids;
  for (PJRT_Device* device : devices) {
    PJRT_DeviceDescription* description = Describe(plugin, device);
    ids.push_back(PJRT_CALL(plugin, DeviceDescription_Id, .device_description = description).id);
  }
  return ids;
}

bool HasPeers() {
  bool is_on_tpu = settings().plugin_path == installation().libtpu;
  bool has_other_hosts =
      is_on_tpu && Variable("TPU_WORKER_HOSTNAMES").find(',') != std::string::npos;
  return has_other_hosts || settings().local_ranks > 1 || ReadNumber("WORLD_SIZE", 0, INT_MAX) > 1;
}

}  // namespace

Client::Client(const Settings& settings, Mesh::Axes mesh_request,
               std::unique_ptr<KeyValueStore> store)
    : store_(std::move(store)), plugin_(settings.plugin_path), client_(plugin_, nullptr) {
  // Only a running client names its platform, and other platforms reject the CPU's option.
  Start({});
  if (platform_ == "cpu") {
    const std::string name = "cpu_device_count";
    Start({{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
            .name = name.data(),
            .name_size = name.size(),
            .type = PJRT_NamedValue_kInt64,
            .int64_value = settings.cpu_devices,
            .value_size = 1}});
  }

  auto found = PJRT_CALL(plugin_, Client_AddressableDevices, .client = client_.get());
  devices_.assign(found.addressable_devices,
                  found.addressable_devices + found.num_addressable_devices);
  // Under torchrun a process has one chip, which scripts call either tpu:0 or tpu:LOCAL_RANK.
  if (devices_.size() == 1) devices_.resize(settings.local_ranks, devices_[0]);
  ids_ = ReadIds(plugin_, devices_);
  auto all = PJRT_CALL(plugin_, Client_Devices, .client = client_.get());
  slice_ids_ = ReadIds(plugin_, {all.devices, all.num_devices});
  if (!mesh_request.empty()) mesh() = MeshFor(std::move(mesh_request));
}

Mesh Client::MeshFor(Mesh::Axes request) const {
  RequireOneProcess(slice_ids_.size() == ids_.size());
  return {std::move(request), std::ssize(devices_)};
}

void Client::Start(const std::vector<PJRT_NamedValue>& options) {
  client_.reset();
  PJRT_Client_Create_Args args{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                               .create_options = options.data(),
                               .num_options = options.size()};
  if (store_) store_->InstallCallbacks(args);
  client_.reset(plugin_.Call(plugin_.api()->PJRT_Client_Create, "PJRT_Client_Create", args).client);
  auto name = PJRT_CALL(plugin_, Client_PlatformName, .client = client_.get());
  platform_.assign(name.platform_name, name.platform_name_size);
}

Executable Client::Compile(const std::string& stablehlo, const Dims& device_ids) const {
  std::string text = platform_ == "cpu" ? WithWideProducts(stablehlo) : stablehlo;
  PJRT_Program program = AsProgram(text);
  std::string options = CompileOptions(platform_, stablehlo, device_ids);
  auto compiled =
      PJRT_CALL(plugin_, Client_Compile, .client = client_.get(), .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size());
  return {plugin_, compiled.executable};
}

Executable Client::Deserialize(const std::string& bytes) const {
  auto loaded =
      PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = client_.get(),
                .serialized_executable = bytes.data(), .serialized_executable_size = bytes.size());
  return {plugin_, loaded.loaded_executable};
}

std::pair<Buffer, Event> Client::Upload(Chips chips, const Type& type, const Sharding& sharding,
                                        const void* host, bool is_lasting) const {
  Span span("tpu::upload");
  auto semantics = is_lasting ? PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes
                              : PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  Buffer buffer(sharding);
  Event done;
  try {
    for (int64_t chip = 0; chip < std::ssize(chips); ++chip) {
      ShardWindow window(type, sharding, chip);
      const Dims& shape = window.type().shape;
      auto upload =
          PJRT_CALL(plugin_, Client_BufferFromHostBuffer, .client = client_.get(),
                    .data = static_cast<const char*>(host) + window.byte_offset(),
                    .type = ElementType(type.dtype), .dims = shape.data(), .num_dims = shape.size(),
                    .byte_strides = window.is_contiguous() ? nullptr : window.byte_strides().data(),
                    .num_byte_strides = window.is_contiguous() ? 0 : shape.size(),
                    .host_buffer_semantics = semantics, .device = chips[chip]);
      buffer.AddShard(plugin_, upload.buffer);
      done.Add(plugin_, upload.done_with_host_buffer);
      metrics().bytes_to_device += window.type().bytes();
    }
  } catch (const c10::Error&) {
    // The earlier chips may still be reading the host's memory.
    done.AwaitToTheEnd();
    throw;
  }
  return {std::move(buffer), std::move(done)};
}

std::string Client::Kind(PJRT_Device* device) const {
  auto kind =
      PJRT_CALL(plugin_, DeviceDescription_Kind, .device_description = Describe(plugin_, device));
  return {kind.device_kind, kind.device_kind_size};
}

std::string Client::SerializedTopology() const {
  try {
    auto found = PJRT_CALL(plugin_, Client_TopologyDescription, .client = client_.get());
    auto serialized = PJRT_CALL(plugin_, TopologyDescription_Serialize, .topology = found.topology);
    std::string bytes(serialized.serialized_bytes, serialized.serialized_bytes_size);
    serialized.serialized_topology_deleter(serialized.serialized_topology);
    return bytes;
  } catch (const c10::Error&) {
    return "";
  }
}

std::optional<MemoryStats> Client::Memory(PJRT_Device* device) const {
  try {
    auto stats = PJRT_CALL(plugin_, Device_MemoryStats, .device = device);
    if (!stats.bytes_limit_is_set) return std::nullopt;
    return MemoryStats{.in_use = stats.bytes_in_use, .limit = stats.bytes_limit};
  } catch (const c10::Error&) {
    return std::nullopt;  // Statistics are optional.
  }
}

std::string Client::Version() const {
  auto version = PJRT_CALL(plugin_, Client_PlatformVersion, .client = client_.get());
  return {version.platform_version, version.platform_version_size};
}

const Client& client() {
  TORCH_CHECK(!IsForkedChild(),
              "the tpu device cannot be used in a forked subprocess once the parent has used it. "
              "Start the process with the 'spawn' method");
  // Never destroyed: tensors outlive static destructors.
  static const Client& instance = []() -> const Client& {
    setenv("TF_CPP_MIN_LOG_LEVEL", "3", /*replace=*/0);
    KeptSignals kept;
    Mesh::Axes mesh_request = RequestedMesh();
    // The plugin would wait for the other processes before it could say that there are any.
    if (!mesh_request.empty()) RequireOneProcess(!HasPeers());
    auto* created = new Client(settings(), mesh_request, BeforeStart() ? BeforeStart()() : nullptr);
    WatchForForks();
    // Dumped programs name the user's lines.
    if (settings().dump_directory) ++site_watchers;
    started = true;
    return *created;
  }();
  return instance;
}

bool HasClient() { return started; }

std::function<std::unique_ptr<KeyValueStore>()>& BeforeStart() {
  static std::function<std::unique_ptr<KeyValueStore>()> hook;
  return hook;
}

}  // namespace torch_tpu::pjrt
