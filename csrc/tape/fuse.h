#pragma once

#include "tape/recording.h"

namespace torch_tpu::tape {

// One kernel that does all that a recording does.
struct Fused {
  // Null if there is nothing to compute.
  KernelRef kernel;
  // The slots that are its operands.
  std::vector<int> operands;
};

// The kernel returns the slots in `results`. `replaced` gives, for each of them, the slot of an
// input whose buffer the result may take over, or -1.
Fused Fuse(const Recording& recording, const std::vector<int>& results,
           const std::vector<int>& replaced);

}  // namespace torch_tpu::tape
