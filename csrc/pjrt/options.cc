#include "pjrt/options.h"

#include <cstdint>

namespace torch_tpu::pjrt {
namespace {

// Just enough of the protobuf wire format to avoid linking protobuf.
std::string Varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string NumberField(uint64_t field, uint64_t number) {
  return Varint(field << 3) + Varint(number);
}

std::string BytesField(uint64_t field, const std::string& bytes) {
  return Varint(field << 3 | 2) + Varint(bytes.size()) + bytes;
}

// Field numbers in xla/pjrt/proto/compile_options.proto.
constexpr int kTupled = 2, kBuildOptions = 3, kOverrides = 7;
constexpr int kReplicas = 4, kPartitions = 5, kUsesSpmd = 6, kAssignment = 9;
constexpr int kUsesShardy = 19, kOptimizationLevel = 24;
constexpr int kReplicaCount = 1, kPartitionCount = 2, kPartition = 3, kDeviceIds = 1;
constexpr int kKey = 1, kValue = 2;
constexpr int kBoolValue = 2;

std::string Override(const std::string& flag, bool value) {
  return BytesField(kOverrides,
                    BytesField(kKey, flag) + BytesField(kValue, NumberField(kBoolValue, value)));
}

std::string Replicated(const Dims& device_ids) {
  std::string counts = NumberField(kReplicas, device_ids.size()) + NumberField(kPartitions, 1);
  std::string packed;
  for (int64_t id : device_ids) packed += Varint(id);
  std::string assignment = NumberField(kReplicaCount, device_ids.size()) +
                           NumberField(kPartitionCount, 1) +
                           BytesField(kPartition, BytesField(kDeviceIds, packed));
  return counts + BytesField(kAssignment, assignment);
}

std::string Partitioned(const Dims& device_ids) {
  std::string counts = NumberField(kReplicas, 1) + NumberField(kPartitions, device_ids.size());
  std::string assignment =
      NumberField(kReplicaCount, 1) + NumberField(kPartitionCount, device_ids.size());
  for (int64_t id : device_ids) {
    assignment += BytesField(kPartition, BytesField(kDeviceIds, Varint(id)));
  }
  return counts + NumberField(kUsesSpmd, 1) + BytesField(kAssignment, assignment) +
         NumberField(kUsesShardy, 1);
}

// Our programs declare all their arguments on their first line.
int64_t ArgumentCount(std::string_view stablehlo) {
  return std::ranges::count(stablehlo.substr(0, stablehlo.find('\n')), '%');
}

}  // namespace

std::string CompileOptions(std::string_view platform, std::string_view stablehlo,
                           const Dims& device_ids, int optimization_level) {
  bool is_for_mesh =
      stablehlo.starts_with("module attributes {mhlo.num_partitions") && device_ids.size() > 1;
  std::string build = is_for_mesh ? Partitioned(device_ids) : Replicated(device_ids);
  if (optimization_level > 0) build += NumberField(kOptimizationLevel, optimization_level);
  std::string options = BytesField(kBuildOptions, build);
  // A TPU has little room for a program's list of arguments, so a long list becomes one tuple. JAX
  // uses the same limit.
  if (platform == "tpu" && ArgumentCount(stablehlo) > 2000) options += NumberField(kTupled, 1);
  // Otherwise fused bf16 ops skip their rounding, and results depend on where programs are cut.
  options += Override("xla_allow_excess_precision", false);
  if (platform == "cpu") {
    // Fast math assumes that no value is NaN or infinite.
    options += Override("xla_cpu_enable_fast_math", false);
    // Otherwise maximum and minimum drop NaN.
    options += Override("xla_cpu_enable_fast_min_max", false);
    // With XNNPACK, a product can go on using a matrix's old values after an update in place.
    options += Override("xla_cpu_use_xnnpack", false);
  }
  return options;
}

std::string ProfileOptions() {
  // Field numbers in tsl/profiler/protobuf/profiler_options.proto.
  constexpr int kHostLevel = 2, kDeviceLevel = 3, kVersion = 5, kIncludesPrograms = 7;
  return NumberField(kHostLevel, 2) + NumberField(kDeviceLevel, 1) + NumberField(kVersion, 1) +
         NumberField(kIncludesPrograms, 1);
}

PJRT_Program AsProgram(const std::string& stablehlo) {
  static const std::string format = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(stablehlo.data()),  // Compiling only reads it.
          .code_size = stablehlo.size(),
          .format = format.data(),
          .format_size = format.size()};
}

}  // namespace torch_tpu::pjrt
