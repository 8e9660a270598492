#pragma once

#include "padding/dynamism.h"
#include "tape/recording.h"
#include "tape/scalars.h"

namespace torch_tpu::padding_policy {

using namespace tape;  // NOLINT(google-build-using-namespace)

// A kernel, rewritten for buffers that may be padded.
struct Variant {
  // Where one of the variant's operands comes from: the exact kernel's operands, or else a runtime
  // scalar or a table.
  struct Source {
    int operand;
    DataRef constant;
  };

  KernelRef kernel;
  std::vector<Source> sources;
  std::vector<PaddingRef> result_paddings;
};

// A rule could not handle the kernel.
struct RewriteError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `paddings` has the padding of each operand.
Variant BuildVariant(const Kernel& exact, const padding::Dynamism& dynamism,
                     const padding::BucketOf& bucket_of, const std::vector<PaddingRef>& paddings,
                     RuntimeScalars& scalars, const Uploader& upload);

// A variant that needs no rule: it crops its operands, and computes with exact shapes. It then pads
// its results as `result_paddings` say, which may be empty.
Variant BuildCroppingVariant(const Kernel& exact, const std::vector<PaddingRef>& paddings,
                             const std::vector<PaddingRef>& result_paddings,
                             RuntimeScalars& scalars);

// A variant that only gives an array of this type another padding.
Variant BuildRepaddingVariant(const Type& type, const PaddingRef& from, const PaddingRef& to,
                              RuntimeScalars& scalars);

}  // namespace torch_tpu::padding_policy
