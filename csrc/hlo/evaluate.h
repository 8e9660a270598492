#pragma once

#include <functional>
#include <optional>

#include "base/hash.h"
#include "hlo/int_array.h"

// Runs the integer arithmetic of a function on the host, so that a check on indices can raise at
// the call.
namespace torch_tpu::hlo {

// The part of a function that computes one of its results. The fields are indices into the
// function's results, arguments and instructions.
struct Derivation {
  size_t result;
  std::vector<size_t> arguments;
  std::vector<size_t> instructions;
  // Equal for derivations that compute the same from their arguments, in whatever function.
  Hash id;
};

// Finds the derivation of a result. Returns null if that needs a float, a very large array, or an
// op that the host cannot run.
std::optional<Derivation> Derive(const Region& function, size_t result);

// Computes a derivation's result. `arguments` holds only the arguments that the derivation lists.
IntArray Evaluate(const Region& function, const Derivation& derivation,
                  const std::vector<IntArray>& arguments);

}  // namespace torch_tpu::hlo
