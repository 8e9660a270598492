#pragma once

#include "bucket/motion.h"
#include "bucket/padded.h"

namespace torch_tpu::bucket {

// Emits into the current function what `function` does, with all that `motion` names padded or
// given at run time. The text then depends on the buckets alone, unless an op has no rule.
std::vector<Padded> Rewrite(const Region& function, const Motion& motion,
                            const std::vector<Padded>& arguments);

}  // namespace torch_tpu::bucket
