#pragma once

#include <unordered_map>

#include "hlo/instruction.h"

namespace torch_tpu::tape {

using Instructions = std::vector<const hlo::Instruction*>;
// Maps a value's id to the place of an instruction.
using Places = std::unordered_map<int, int>;

Places ProducersOf(const Instructions& instructions);

// Returns the function's instructions in an order in which equal layers are equal runs.
Instructions InLayerOrder(const hlo::Region& function);

}  // namespace torch_tpu::tape
