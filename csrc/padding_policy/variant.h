#pragma once

#include "padding/dynamism.h"
#include "tape/recording.h"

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

// A rule could not handle the kernel.
struct RewriteError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `paddings` are those of the operands.
Variant BuildVariant(const Kernel& exact, const padding::Dynamism& dynamism,
                     const std::vector<PaddingRef>& paddings, RuntimeScalars& numbers);

// A variant that needs no rule: it crops its operands, and computes with exact shapes. It then pads
// its results as `result_paddings` say, which may be empty.
Variant BuildCroppingVariant(const Kernel& exact, const std::vector<PaddingRef>& paddings,
                             const std::vector<PaddingRef>& result_paddings,
                             RuntimeScalars& numbers);

}  // namespace torch_tpu::graph
