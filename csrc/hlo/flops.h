#pragma once

#include "hlo/instruction.h"

namespace torch_tpu::hlo {

struct Flops {
  // The FLOPs with the body of each loop counted once, as in XLA's estimates.
  double once = 0;
  // The FLOPs of every loop iteration after the first.
  double repeated = 0;
};

// Adds to `flops` the matrix products and convolutions of a region that runs `rounds` times.
void CountFlops(const Region& region, Flops& flops, double rounds = 1);

}  // namespace torch_tpu::hlo
