#pragma once

#include <string>
#include <string_view>

namespace torch_tpu::pjrt {

// Works around a bug in XLA's CPU plugin. The plugin keeps the operands of a bfloat16 or 8-bit
// matrix product narrow if its matmul library can multiply them. A later pass may fold a transpose
// into the product, which the library then refuses, and the program fails when it runs.
//
// Returns the program with such operands converted to the result type of their product, which is
// exact. Only programs for the CPU plugin go through this.
std::string WithWideProducts(std::string_view stablehlo);

}  // namespace torch_tpu::pjrt
