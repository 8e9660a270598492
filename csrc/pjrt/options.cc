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
constexpr int kReplicas = 4, kPartitions = 5;
constexpr int kKey = 1, kValue = 2;
constexpr int kBoolValue = 2;

std::string Override(const std::string& flag, bool value) {
  return BytesField(kOverrides,
                    BytesField(kKey, flag) + BytesField(kValue, NumberField(kBoolValue, value)));
}

}  // namespace

std::string CompileOptions(std::string_view platform) {
  std::string options =
      BytesField(kBuildOptions, NumberField(kReplicas, 1) + NumberField(kPartitions, 1)) +
      NumberField(kPortable, 1);
  // Otherwise fused bf16 ops skip their rounding, and results depend on where programs are cut.
  options += Override("xla_allow_excess_precision", false);
  // Otherwise maximum and minimum drop NaN.
  if (platform == "cpu") options += Override("xla_cpu_enable_fast_min_max", false);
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
