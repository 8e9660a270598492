#pragma once

#include <string>
#include <string_view>

#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// The serialized CompileOptionsProto of a portable, single-device program.
std::string CompileOptions(std::string_view platform);

// It points into `stablehlo`.
PJRT_Program AsProgram(const std::string& stablehlo);

}  // namespace torch_tpu::pjrt
