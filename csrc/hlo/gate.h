#pragma once

#include <map>

#include "hlo/function.h"

namespace torch_tpu::hlo {

// Emits into the current function what `function` does, but with conditional updates. `previous`
// maps the index of a result to the value that it replaces. That result equals the replaced value
// if the scalar `passes` is false, or if one of the function's last `verdicts` results is a
// failure.
Values EmitGated(const Region& function, const Values& arguments,
                 const std::map<size_t, Value>& previous, size_t verdicts, const Value& passes);

}  // namespace torch_tpu::hlo
