// Guards keep XLA from merging the pairs of ops in rewrites.h, so that a value does not depend on
// which ops share its program. A guard is an identity that XLA cannot see through.
#pragma once

#include <memory>
#include <set>

#include "hlo/rewrites.h"

namespace torch_tpu::hlo {

// A summary of which rewrites could cross a function's boundary, since XLA inlines every call. A
// call instruction carries its callee's summary as its details, so that the caller adds only the
// guards that are needed.
struct Exposure {
  struct Result {
    Patterns patterns = 0;
    // The indices of the arguments that XLA may see in place of this result.
    std::set<size_t> arguments;
  };

  // For each argument, the patterns that XLA would merge with the ops that use it.
  std::vector<Patterns> merges;
  std::vector<Result> results;
};
using ExposureRef = std::shared_ptr<const Exposure>;

// Returns the exposure that `function` has once Guarded has added its guards.
ExposureRef ExposureOf(const Region& function);

// Returns `function` with its guards inserted. The guards take new value ids from the current
// Function.
Region Guarded(Region function);

}  // namespace torch_tpu::hlo
