#pragma once

#include <string>
#include <string_view>

namespace torch_tpu::pjrt {

// The serialized CompileOptionsProto of a portable, single-device program.
std::string CompileOptions(std::string_view platform);

}  // namespace torch_tpu::pjrt
