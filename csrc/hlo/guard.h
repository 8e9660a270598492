// Guards keep XLA from merging the pairs of ops in rewrites.h, so that a value does not depend on
// which ops share its program. A guard is an identity that XLA cannot see through.
#pragma once

#include <memory>
#include <set>

#include "hlo/rewrites.h"

namespace torch_tpu::hlo {

// What a function's caller has to know of it, since XLA inlines every call. As the details of a
// call, it limits the guards around that call to those that are needed.
struct Exposure {
  struct Result {
    Patterns patterns = 0;
    // The positions of the arguments that show through to it.
    std::set<size_t> arguments;
  };

  // For each argument, the patterns that XLA would merge into the function.
  std::vector<Patterns> merges;
  std::vector<Result> results;
};
using ExposureRef = std::shared_ptr<const Exposure>;

// Of the function that Guarded makes of this one.
ExposureRef ExposureOf(const Region& function);

// The same function with its guards. Their values are new ones of the current function.
Region Guarded(Region function);

}  // namespace torch_tpu::hlo
