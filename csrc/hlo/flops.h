#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

struct Flops {
  // With the body of each loop counted once, as in XLA's estimates.
  double once = 0;
  // In the later rounds of loops.
  double repeated = 0;
};

// Adds those of the products and convolutions in a region that runs `rounds` times.
void CountFlops(const Region& region, Flops& flops, double rounds = 1);

}  // namespace torch_tpu::hlo
