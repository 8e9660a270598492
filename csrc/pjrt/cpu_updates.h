#pragma once

#include <string>
#include <string_view>

namespace torch_tpu::pjrt {

// To overwrite part of a bfloat16 array, XLA's CPU plugin converts the whole array to float32 and
// back. One token's write into a cache would then take as long as a copy of the cache.
//
// Returns the program with such updates applied to the arrays' bits, which the plugin does in
// place, except for a scatter on a mesh, with many points, or not along the first dimension.
// Only programs for the CPU plugin go through this.
std::string WithUpdatesOfBits(std::string_view stablehlo);

}  // namespace torch_tpu::pjrt
