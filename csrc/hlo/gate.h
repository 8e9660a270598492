#pragma once

#include <map>

#include "hlo/function.h"

namespace torch_tpu::hlo {

// Whether the result is the first operand, with some of its elements replaced.
bool WritesPart(const Instruction& instruction);

// Emits a copy of `function` into the current function, in which updates take effect only if every
// check passes. `previous` maps the index of each result that is an update to the old value that it
// replaces. Such a result equals the old value if the scalar `passes` is false, or if one of the
// function's own verdicts (its last `verdicts` results) is a failure.
Values EmitGated(const Region& function, const Values& arguments,
                 const std::map<size_t, Value>& previous, size_t verdicts, const Value& passes);

}  // namespace torch_tpu::hlo
