#pragma once

#include <span>

#include "base/sharding.h"
#include "hlo/function.h"

namespace torch_tpu::sharding {

// XLA partitions a few ops wrongly, or only by giving each chip the whole operand. For those, this
// returns a function that emits other ops with the same results. For all others it returns null.
hlo::RegionBody SubstituteFor(const hlo::Instruction& instruction,
                              std::span<const Sharding> operands);

}  // namespace torch_tpu::sharding
