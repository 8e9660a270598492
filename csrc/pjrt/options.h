#pragma once

#include <string>
#include <string_view>

#include "base/type.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// Returns the serialized CompileOptionsProto of a program with one replica on each of `device_ids`,
// or with one partition on each if the program is for a mesh. An `optimization_level` of 0 leaves
// the level to the compiler.
std::string CompileOptions(std::string_view platform, std::string_view stablehlo = {},
                           const Dims& device_ids = {0}, int optimization_level = 0);

// Returns the serialized ProfileOptions for a trace of both host and device.
std::string ProfileOptions();

// Wraps the text for PJRT without copying it, so `stablehlo` must outlive the result.
PJRT_Program AsProgram(const std::string& stablehlo);

}  // namespace torch_tpu::pjrt
