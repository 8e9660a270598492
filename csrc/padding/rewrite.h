#pragma once

#include "padding/dynamism.h"
#include "padding/padded.h"

namespace torch_tpu::padding {

// Emits into the current function what `function` does, with all that `dynamism` names padded or
// given at run time. The text then depends on the buckets alone, unless an op has no rule.
std::vector<Padded> Rewrite(const Region& function, const Dynamism& dynamism,
                            const std::vector<Padded>& arguments);

}  // namespace torch_tpu::padding
