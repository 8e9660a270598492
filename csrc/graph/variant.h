#pragma once

#include "bucket/motion.h"
#include "graph/recording.h"

namespace torch_tpu::graph {

// A kernel, rewritten for buffers that may be padded.
struct Variant {
  // An operand of the exact kernel, or else a number.
  struct Source {
    int operand;
    DataRef number;
  };

  KernelRef kernel;
  std::vector<Source> sources;
  std::vector<PaddingRef> result_paddings;
};

// `paddings` are those of the operands.
Variant BuildVariant(const Kernel& exact, const bucket::Motion& motion,
                     const std::vector<PaddingRef>& paddings, Numbers& numbers);

}  // namespace torch_tpu::graph
