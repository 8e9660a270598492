#pragma once

#include <functional>
#include <optional>

#include "hlo/int_array.h"

// Runs the integer arithmetic of a function on the host.
namespace torch_tpu::hlo {

// The part of a function that computes one of its results, as indices into the function.
struct Derivation {
  size_t result;
  std::vector<size_t> arguments;
  std::vector<size_t> instructions;
};

// Null if the result needs a float, or an op that the host cannot run.
std::optional<Derivation> Derive(const Region& function, size_t result);

// `arguments` are those that the derivation lists.
IntArray Evaluate(const Region& function, const Derivation& derivation,
                  const std::vector<IntArray>& arguments);

}  // namespace torch_tpu::hlo
