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
constexpr int kBuildOptions = 3, kPortable = 4, kOverrides = 7;
constexpr int kReplicas = 4, kPartitions = 5, kAssignment = 9;
constexpr int kReplicaCount = 1, kPartitionCount = 2, kPartition = 3, kDeviceIds = 1;
constexpr int kKey = 1, kValue = 2;
constexpr int kBoolValue = 2;

std::string Override(const std::string& flag, bool value) {
  return BytesField(kOverrides,
                    BytesField(kKey, flag) + BytesField(kValue, NumberField(kBoolValue, value)));
}

std::string Placement(const Dims& device_ids) {
  std::string counts =
      NumberField(kReplicas, std::max<size_t>(device_ids.size(), 1)) + NumberField(kPartitions, 1);
  if (device_ids.empty()) return BytesField(kBuildOptions, counts) + NumberField(kPortable, 1);
  std::string packed;
  for (int64_t id : device_ids) packed += Varint(id);
  std::string assignment = NumberField(kReplicaCount, device_ids.size()) +
                           NumberField(kPartitionCount, 1) +
                           BytesField(kPartition, BytesField(kDeviceIds, packed));
  return BytesField(kBuildOptions, counts + BytesField(kAssignment, assignment));
}

}  // namespace

std::string CompileOptions(std::string_view platform, const Dims& device_ids) {
  std::string options = Placement(device_ids);
  // Otherwise fused bf16 ops skip their rounding, and results depend on where programs are cut.
  options += Override("xla_allow_excess_precision", false);
  if (platform == "cpu") {
    // Otherwise maximum and minimum drop NaN.
    options += Override("xla_cpu_enable_fast_min_max", false);
    // With XNNPACK, a product can go on using a matrix's old values after an update in place.
    options += Override("xla_cpu_use_xnnpack", false);
  }
  return options;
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
