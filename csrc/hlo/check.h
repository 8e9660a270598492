#pragma once

#include <cstdint>
#include <string>

namespace torch_tpu::hlo {

// A condition on values that only the device knows. XLA cannot raise, so a program returns the
// least and the greatest of the values, and the host compares them with these bounds.
struct Check {
  enum class Raises : uint8_t { kRuntimeError, kIndexError, kLinAlgError };

  int64_t low;
  int64_t high;  // Inclusive.
  // "{}" stands for the offending value.
  std::string message;
  Raises raises;
};

}  // namespace torch_tpu::hlo
