#pragma once

#include <string>
#include <string_view>

#include "base/type.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// The serialized CompileOptionsProto of a program with a replica on each of these devices. With
// none it is portable, and runs on one. An `optimization_level` of 0 is the compiler's own choice.
std::string CompileOptions(std::string_view platform, std::string_view stablehlo = {},
                           const Dims& device_ids = {}, int optimization_level = 0);

// The serialized ProfileOptions of a trace of both host and device.
std::string ProfileOptions();

// It points into `stablehlo`.
PJRT_Program AsProgram(const std::string& stablehlo);

}  // namespace torch_tpu::pjrt
