#pragma once

#include <c10/util/FunctionRef.h>

#include "tape/tape.h"

namespace torch_tpu::tape {

// A long kernel, such as a compiled graph, as calls of shorter kernels. The blocks that repeat in
// it share one kernel, so the tape compiles them once, as it does with eager code's blocks.
//
// Values are numbered: first the long kernel's operands, then the results of each part in turn.
struct Parts {
  struct Part {
    KernelRef kernel;
    std::vector<int> operands;
    // For each of the part's results: which result of the long kernel it is, or -1.
    std::vector<int> results;
  };

  std::vector<Part> parts;
};

// Returns null if too little of the kernel repeats.
std::shared_ptr<const Parts> DivideKernel(const Kernel& whole, BlockSize size);

// Has `append` record the op, or each of its parts if it has any. Sets `results` to the op's.
void ForEachPart(const Op& op, std::vector<Data*>& results,
                 c10::function_ref<std::span<const DataRef>(const Op&)> append);

}  // namespace torch_tpu::tape
