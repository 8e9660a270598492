#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// Estimates how long something takes to compile, in units of one elementwise op. XLA's time goes
// into the loops that it generates. A product or a reduction gets a loop of its own, while
// elementwise ops and views join the loop of a neighbour.
int CompileCost(const Instruction& instruction);
int CompileCost(const Region& function);

}  // namespace torch_tpu::hlo
