#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

// Estimates how long a function takes to compile, in units of one elementwise op. XLA's time goes
// into the loops that it generates. A product or a reduction gets a loop of its own, while
// elementwise ops and views join the loop of a neighbour.
int CompileCost(const Region& function);

}  // namespace torch_tpu::hlo
