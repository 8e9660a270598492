#pragma once

#include <string>
#include <string_view>

namespace torch_tpu::pjrt {

// Works around a fault of XLA's CPU plugin. The plugin keeps the operands of a bfloat16 or 8-bit
// matrix product narrow if its library can multiply them. A later pass may fold a transpose into
// the product, which the library then refuses, and the program fails when it runs.
//
// Returns the program with such operands converted to the type of their product, which is exact.
// Other plugins get the narrow operands.
std::string WithWideProducts(std::string_view stablehlo);

}  // namespace torch_tpu::pjrt
