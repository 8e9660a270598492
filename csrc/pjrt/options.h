#pragma once

#include <string>
#include <string_view>

#include "base/type.h"
#include "pjrt/plugin.h"

namespace torch_tpu::pjrt {

// The serialized CompileOptionsProto of a program with a replica on each of these devices. With
// none it is portable, and runs on one.
std::string CompileOptions(std::string_view platform, const Dims& device_ids = {});

// It points into `stablehlo`.
PJRT_Program AsProgram(const std::string& stablehlo);

}  // namespace torch_tpu::pjrt
