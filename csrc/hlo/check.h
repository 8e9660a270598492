#pragma once

#include <cstdint>
#include <string>

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// A condition on the values of a tensor, such as "every index is in range". XLA cannot raise, so a
// function returns a verdict for each of its checks: an int64[2] that holds whether the check
// passed, and the offending value.
struct Check {
  enum class Raises : uint8_t { kRuntimeError, kIndexError, kLinAlgError };

  // Throw replaces "{}" in the message with the offending value.
  std::string message;
  Raises raises;

  [[noreturn]] void Throw(int64_t offender, const std::string& advice = "") const;
};

// Returns the verdict on whether every element of `x` is within [low, high].
Value Verdict(const Value& x, int64_t low, int64_t high);
Value HasPassed(const Value& verdict);

}  // namespace torch_tpu::hlo
