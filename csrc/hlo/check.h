#pragma once

#include <cstdint>
#include <string>

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// A condition on the values of a tensor. XLA cannot raise, so a function returns a verdict for
// each of its checks: a pair of int64 that holds whether the check passed, and the offending value.
struct Check {
  enum class Raises : uint8_t { kRuntimeError, kIndexError, kLinAlgError };

  // "{}" stands for the offending value.
  std::string message;
  Raises raises;

  [[noreturn]] void Throw(int64_t offender, const std::string& advice = "") const;
};

// The verdict on whether all of `x` is within [low, high].
Value Verdict(const Value& x, int64_t low, int64_t high);
Value HasPassed(const Value& verdict);

}  // namespace torch_tpu::hlo
